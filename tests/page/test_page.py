"""The page in headless Chromium, against the real Gateway and engine."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select
from starlette.responses import PlainTextResponse

from specray.serve.engine_service import EngineService
from specray.serve.gateway import Gateway
from tests.page.servers import Forwarder, PausingServer
from tests.support.in_process import InProcessServer

# A token is a byte. Lookup can guess the second half, and nothing in the first.
REPEATED = "ABCDEFGHIJKLMNQRUVWXYZ ABCDEFGHIJKLMNQRUVWXYZ"
HTML = (
    '<img src=x onerror="document.title=1"><script>document.title=2</script><b>&amp;</b>\n é 日本'
)


def rows(page, table):
    return page.each(f"{table} tr", "[...node.cells].map(cell => cell.textContent)")


def accepted(server, **labels):
    return server.metrics(**labels)["spec_decode_num_accepted_tokens_total"]


def test_a_chat_colours_each_token_by_its_proposer_and_keeps_the_conversation(page, server):
    before = accepted(server)
    server.will_say(REPEATED, "yes", "no")
    page.open(server.url).send("one")
    assert page.texts(".text") == [REPEATED]
    sources = page.each(".text span", "node.dataset.source")
    assert set(sources[:23]) == {"target"}
    assert sources.count("lookup") == accepted(server) - before > 10
    num_passes = len(sources) - sources.count("lookup") + (sources[-1] == "lookup")
    assert page.texts(".figures")[0].split()[:5] == f"46 tokens in {num_passes} passes".split()
    assert page.find("#model").get_property("value") == "tiny"

    look = "(s => [s.backgroundColor, s.textDecorationLine])(getComputedStyle(node))"
    assert page.texts("#legend span") == ["target", "lookup"]
    target, lookup = page.each("#legend span", look)
    assert all(a != b for a, b in zip(target, lookup, strict=True))
    assert page.each(".text span", look) == [lookup if s == "lookup" else target for s in sources]

    page.send("two")
    assert f"user: one<|end|>assistant: {REPEATED}<|end|>user: two" in server.replies.prompts[-1]
    page.find("#clear").click()
    page.send("three")
    assert page.texts(".question, .text") == ["three", "no"]
    assert "user: one" not in server.replies.prompts[-1]


def test_html_in_a_prompt_or_a_reply_stays_text(page, server):
    server.will_say(HTML, HTML, HTML)
    page.open(server.url).send("<i>hi</i>")
    page.send("<i>hi</i>", "#compare")
    assert page.texts(".question") == ["<i>hi</i>"] * 2
    assert page.texts(".text") == [HTML] * 3
    assert page.texts("main :is(img, script, b, i)") == []
    assert page.driver.title == "specray"


def test_the_comparison_samples_one_text_twice_without_help_from_any_cache(page, tiny, tiny_draft):
    with InProcessServer(model=tiny, speculative_model=tiny_draft, num_speculative_tokens=3) as s:
        page.open(s.url)
        page.type("#temperature", "1")
        page.type("#max-tokens", "40")
        for _ in range(2):
            page.send("A prompt that is longer than a block of the prefix cache. " * 2, "#compare")
        metrics = s.metrics()
    first_on, first_off, second_on, second_off = page.texts(".text")
    assert first_on == first_off != second_on == second_off
    assert metrics["prefix_cache_hits_total"] == 0 < metrics["prefix_cache_queries_total"]
    assert "draft" in page.each(".side:first-child .text span", "node.dataset.source")
    assert set(page.each(".side:last-child .text span", "node.dataset.source")) == {"target"}
    assert all(verdict.startswith("The same text.") for verdict in page.texts(".verdict"))
    assert "Other requests" not in page.find("#turns").text


def test_the_comparison_gives_both_speeds_and_their_ratio(page, server):
    server.will_say(REPEATED * 4, REPEATED * 4)
    page.open(server.url).send("go", "#compare")
    on, off = (float(text.split()[0].replace(",", "")) for text in page.texts(".speed"))
    ratio = re.search(r"at ([\d.]+)\N{MULTIPLICATION SIGN}", page.find(".verdict").text)[1]
    assert float(ratio) == pytest.approx(on / off, rel=0.05, abs=0.01)


def test_the_comparison_admits_different_texts_and_other_traffic(page, server):
    server.will_say("ab#" + REPEATED[:20], "other", "ab#Xd")
    server.pause_at("#")
    page.open(server.url).begin("go", "#compare")
    page.expect(".text", "ab#", "")
    with ThreadPoolExecutor() as pool:
        pool.submit(server.http.post, "/v1/completions", json={"prompt": "x", "temperature": 0})
        page.wait(lambda: server.status()["requests"] == 2, "the other request")
        server.resume()
    page.finish()
    assert page.find(".verdict").text.startswith("The texts differ from token 4 on.")
    note = page.find(".verdict + .note").text
    assert "Other requests got 6 tokens" in note
    assert "only a rough speed" in note


def test_a_gain_that_fewer_passes_cannot_explain_is_called_noise(page, server):
    server.will_say("ab%d", "ab#d")
    server.pause_at("%")  # a run has a speed only if it comes in several chunks
    # The page's clock goes on by a millisecond each time that it is read, unless the test moves it.
    page.open(server.url).driver.execute_script("time = 0; performance.now = () => ++time")
    page.begin("go", "#compare")
    page.expect(".text", "ab%", "")
    server.pause_at("#")
    page.expect(".text", "ab%d", "ab#")
    page.driver.execute_script("time += 10_000")
    server.resume()
    page.finish()
    note = page.find(".verdict + .note").text
    assert "No draft was verified" in note
    assert "Fewer passes explain at most 1.00" in note


def test_the_live_figures_are_the_servers(page, server):
    server.will_say(REPEATED + "#.")
    server.pause_at("#")
    page.open(server.url).expect("#rate", "0.0")
    Select(page.find("#model")).select_by_value("tiny:short")
    page.begin("count")
    page.expect("#running, #waiting", "1", "0")
    page.wait(lambda: page.texts("#peak") != ["0 tokens/s"], "a rate")
    server.resume()
    page.expect("#running, #cache, #rate", "0.0", "0", "0%")

    good = int(accepted(server, profile="short"))
    verified = int(server.metrics(profile="short")["spec_decode_num_draft_tokens_total"])
    share = f"{int(100 * good / verified + 0.5)}%"
    assert ["lookup", "short", f"{good} of {verified}", share] in rows(page, "#acceptance")
    (worker,) = server.status()["workers"]
    assert rows(page, "#workers") == [["router", "local", "here", str(worker["pid"]), "ready"]]


def test_answers_that_wait_for_a_place_are_shown_as_queued(page, chat_model):
    with PausingServer(chat_model, max_num_seqs=1) as server, ThreadPoolExecutor() as pool:
        server.will_say("a#b", "a#b", "a#b")
        server.pause_at("#")
        pool.submit(server.http.post, "/v1/completions", json={"prompt": "x" * 400, "n": 3})
        page.open(server.url).expect("#running, #waiting", "1", "2")
        (replica,) = server.status()["replicas"]
        used = 100 * replica["kv_cache_tokens_used"] / replica["kv_cache_tokens"]
        page.expect("#cache", f"{int(used + 0.5)}%")
        server.resume()
    assert used >= 1


def test_the_rate_leaves_out_replicas_that_come_or_go(page, server):
    def scrape(**totals):
        sample = {"name": "generation_tokens_total"}
        return {
            "samples": [sample | {"labels": {"replica": k}, "value": totals[k]} for k in totals]
        }

    page.open(server.url)
    script = "return import('./static/metrics.js').then(m => m.generatedBetween(...arguments))"
    assert page.driver.execute_script(script, scrape(a=10, b=500), scrape(a=17, c=900)) == 7


def test_stop_ends_the_request_and_keeps_the_text_so_far(page, server):
    server.will_say("so far#" + REPEATED * 20, "next")
    server.pause_at("#")
    page.open(server.url).begin("go")
    page.expect(".text", "so far#")
    page.find("#stop").click()
    page.expect(".turn > .note", "Stopped.")
    page.wait(lambda: not server.status()["requests"], "the server to drop the request")
    server.resume()
    page.send("more")
    assert page.texts(".text") == ["so far#", "next"]
    assert "assistant: so far#<|end|>user: more" in server.replies.prompts[-1]


def test_a_refusal_is_shown_and_leaves_the_conversation_as_it_was(page, server):
    server.will_say("fine")
    page.open(server.url).each("#prompt", "node.value = 'x'.repeat(9000)")
    page.find("#send").click()
    page.finish()
    assert "exceeds the context window" in page.find(".turn .error").text
    page.send("short")
    assert page.texts(".text")[-1] == "fine"


def test_a_wrong_key_is_refused_and_the_right_one_opens_the_page(page, chat_model):
    with PausingServer(chat_model, api_key="right") as server:
        server.will_say("welcome")
        page.open(server.url, "Needs a key")
        assert page.texts("#key-error") == [""]
        for key, problem in [
            ("wrong", "The server refused this key."),
            ("ключ", "The key has a character that a header cannot carry."),
        ]:
            page.press(key, Keys.ENTER)
            page.expect("#key-error", problem)
            assert not page.find("#prompt").is_displayed()
        page.press("right", Keys.ENTER)
        page.expect("#connection", "Ready")
        page.press("hello", Keys.ENTER)
        page.expect(".text", "welcome")
        assert not page.find("#key").is_displayed()
        assert page.driver.current_url == f"{server.url}/"


def test_a_server_that_goes_away_mid_stream_is_reported_and_found_again(page, server, chat_model):
    with Forwarder() as address:
        address.point_at(server)
        server.will_say("half#done")
        server.pause_at("#")
        page.open(address.url).begin("go")
        page.expect(".text", "half#")
        address.point_at(None)
        page.expect(".turn .error", "The connection was lost before the answer ended.")
        page.expect("#connection, #rate", "Offline, retrying", "\N{EN DASH}")
        assert page.texts(".text") == ["half#"]

        with PausingServer(chat_model, served_model_name="other") as other:
            other.will_say("whole")
            address.point_at(other)
            page.expect("#connection, #model option", "other", "Ready")
            page.find("#send").click()  # the prompt is back in its box
            page.expect(".text", "half#", "whole")
            page.finish()
            assert other.replies.prompts[-1].count("user: go") == 1

        page.expect("#connection", "Offline, retrying")
        page.send("anyone?", "#compare")
        assert page.texts(".turn .error")[-1] == "The server cannot be reached."
        assert page.texts(".verdict") == []


def test_a_model_without_a_template_continues_the_prompt(page, chat_model, tmp_path):
    model = Path(shutil.copytree(chat_model, tmp_path / "base"))
    (model / "chat_template.jinja").unlink()
    with PausingServer(str(model)) as server:
        server.will_say(" a time", " three", " three")
        page.open(server.url).send("Once upon")
        page.send("One two", "#compare")
        assert page.find("#no-template").is_displayed()
    assert page.texts(".text") == [" a time", " three", " three"]
    prompts = [prompt.removeprefix("<s>") for prompt in server.replies.prompts]
    assert prompts == ["Once upon", "One two", "One two"]


def test_it_works_under_a_route_prefix_and_without_metrics(page, chat_model, monkeypatch):
    build = Gateway.__serve_build_asgi_app__

    def build_with_prefix(gateway):
        """Like Serve, it leaves the prefix in the path, and names it in `root_path`."""
        routes = build(gateway)

        async def app(scope, receive, send):
            path = scope.get("path", "/llm")
            is_served = path.startswith("/llm") and path != "/llm/metrics"
            handler = routes if is_served else PlainTextResponse("not here", 404)
            await handler(scope | {"root_path": "/llm"}, receive, send)

        return app

    monkeypatch.setattr(Gateway, "__serve_build_asgi_app__", build_with_prefix)
    with PausingServer(chat_model) as server:
        server.will_say("here", "here")
        page.open(f"{server.url}/llm").send("where?", "#compare")
        assert page.texts(".text") == ["here", "here"]
        assert "is not known" in page.find(".verdict + .note").text
        page.expect("#acceptance", "/metrics cannot be read.")
    fetched = page.driver.execute_script("return performance.getEntriesByType('resource')")
    assert {each["name"].startswith(f"{server.url}/llm/") for each in fetched} == {True}


def test_the_keyboard_alone_reaches_and_works_every_control(page, server):
    def tab_to(name, *modifiers):
        page.press(*modifiers, Keys.TAB)
        assert page.driver.switch_to.active_element.accessible_name.strip() == name

    server.will_say("wait#more", "same", "same")
    server.pause_at("#")
    page.open(server.url)
    tab_to("Model")
    page.press(Keys.DOWN)
    assert page.find("#model").get_property("value") == "tiny:short"
    tab_to("Conversation")
    tab_to("Message")
    page.press("a", Keys.SHIFT, Keys.ENTER, Keys.NULL, "b", Keys.ENTER)
    page.expect(".question, .text", "a\nb", "wait#")
    page.press(Keys.ESCAPE)
    page.expect("#announcement", "Stopped.")
    server.resume()

    page.press("again")
    tab_to("Send")
    tab_to("Compare on and off")
    page.press(Keys.SPACE)
    page.wait(lambda: page.texts("#announcement")[0].startswith("The same text."), "the verdict")
    for name in ("Stop", "New chat", "Temperature", "Max tokens"):
        tab_to(name)
    for name in ("Temperature", "New chat"):
        tab_to(name, Keys.SHIFT)
    page.press(Keys.ENTER)
    assert page.texts(".turn") == []


def test_a_narrow_screen_needs_no_sideways_scrolling_and_follows_the_text(page, server):
    server.will_say(*[REPEATED.replace(" ", "") * 8] * 3)
    page.emulate(320, 640)
    page.open(server.url).send("w" * 80)
    page.send("again", "#compare")
    page.wait(lambda: "lookup" in page.texts("#acceptance")[0], "a row of acceptance")
    assert page.each("html, #transcript", "node.scrollWidth - node.clientWidth") == [0, 0]
    assert max(page.each("body *", "node.getBoundingClientRect().right")) <= 320
    below = "Math.round(node.scrollHeight - node.scrollTop - node.clientHeight)"
    page.wait(lambda: page.each("#transcript", below) == [0], "the end to be in view")
    assert page.each("#transcript", "node.scrollTop")[0] > 0


def test_a_clusters_long_ids_and_its_troubles_fit_a_narrow_screen(page, server, monkeypatch):
    real_status, common = EngineService.status, {"replica": "k3x9w0qz"}
    workers = [
        common | {"role": "target", "node": "0123abcd" * 7, "pid": 4194303, "state": "ready"},
        common | {"role": "draft", "node": None, "pid": None, "state": "restarting"},
    ]

    async def status(replica):
        troubles = {"workers": workers, "resting": {"draft": "<b>too slow</b>"}}
        return await real_status(replica) | troubles

    monkeypatch.setattr(EngineService, "status", status)
    page.emulate(320, 640)
    page.open(server.url).expect("#remarks li", "draft is resting: <b>too slow</b>")
    assert page.texts("#workers .error") == ["restarting"]
    assert set(page.each("html, .card", "node.scrollWidth - node.clientWidth")) == {0}


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_the_contrast_that_wcag_asks_for(page, server, scheme):
    def luminance(colour):
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
        linear = [x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in parts]
        return sum(w * x for w, x in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    server.will_say(REPEATED, REPEATED)
    page.emulate(scheme=scheme)
    page.open(server.url).send("go", "#compare")
    page.each(".text span:first-child", "node.dataset.source = 'draft'")
    behind = """(function behind(at) {
        const colour = getComputedStyle(at).backgroundColor;
        return colour.startsWith('rgba') ? behind(at.parentElement) : colour;
    })(node)"""
    pairs = page.each(
        "body, body :not(option, :empty)", f"[getComputedStyle(node).color, {behind}]"
    )
    assert (luminance(pairs[0][1]) < 0.5) == (scheme == "dark")
    for pair in pairs:
        darker, lighter = sorted(map(luminance, pair))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair


def test_the_policy_allows_no_other_host_and_no_inline_script(server):
    policy = server.http.get("/").headers["content-security-policy"]
    sources = dict(directive.split(" ", 1) for directive in policy.split("; "))
    assert sources["default-src"] == sources["frame-ancestors"] == "'none'"
    assert {sources[name] for name in sources if name.endswith("-src")} == {"'self'", "'none'"}
