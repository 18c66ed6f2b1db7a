"""Takes docs/page.png from a running server: one chat turn, then one comparison.

    python -m benchmarks.screenshot http://127.0.0.1:8000

It needs chromium and chromedriver on PATH. A server's key is read from SPECRAY_API_KEY.
"""

import argparse
import os
from pathlib import Path
from urllib.parse import urlsplit

from selenium.webdriver import Keys

from specray.api.access import KEY_VARIABLE
from tests.page.browser import Page, start_chromium

CHAT = "Why is the sky blue? Answer in two sentences."
COMPARED = "Write a Python function that checks whether a number is prime. Give only the code."
WIDTH, MIN_HEIGHT = 1280, 720


def connect(page: Page, url: str) -> None:
    page.driver.get(url)
    page.wait(lambda: page.texts("#connection") != ["Connecting"], "the server")
    if page.find("#key").is_displayed():
        if not (key := os.environ.get(KEY_VARIABLE)):
            raise SystemExit(f"the server needs its key: set {KEY_VARIABLE}")
        page.type("#key", key + Keys.ENTER)
        page.wait(lambda: page.texts("#connection") == ["Ready"] or problems(page), "the key")


def problems(page: Page) -> list[str]:
    return [text for text in page.texts("p.error") if text]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/page.png")
    parser.add_argument("--chat", default=CHAT, help="the chat turn's prompt")
    parser.add_argument("--compare", default=COMPARED, help="the comparison's prompt")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--scheme", choices=["light", "dark"], default="light")
    args = parser.parse_args()

    with start_chromium(urlsplit(args.url).hostname) as driver:
        page = Page(driver, timeout_s=600)
        page.emulate(WIDTH, MIN_HEIGHT, args.scheme)
        connect(page, args.url)
        if not problems(page):
            page.type("#max-tokens", str(args.max_tokens))
            page.send(args.chat)
            page.send(args.compare, "#compare")
        if found := problems(page):
            raise SystemExit(found[0])
        page.expect("#running", "0")
        hidden = max(page.each("#transcript, #live", "node.scrollHeight - node.clientHeight"))
        page.emulate(WIDTH, MIN_HEIGHT + hidden, args.scheme, scale=1.5)
        args.output.write_bytes(driver.get_screenshot_as_png())
        print(*page.texts(".verdict"), f"Wrote {args.output}", sep="\n")


if __name__ == "__main__":
    main()
