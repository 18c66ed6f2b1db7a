import json
import re
import subprocess
from pathlib import Path

import yaml
from prometheus_client.core import CounterMetricFamily

from specray import SamplingParams, SpeculationParams
from specray.serve.exporter import MetricsExporter
from tests.support.marks import need, on_both_servers

ROOT = Path(__file__).parents[2]
SAMPLING = SamplingParams(seed=1, max_tokens=60, ignore_eos=True)


def queries():
    panels = json.loads((ROOT / "deployments/dashboard.json").read_text())["panels"]
    (group,) = yaml.safe_load((ROOT / "deployments/alerts.yaml").read_text())["groups"]
    return [each["expr"] for each in [*group["rules"], *(t for p in panels for t in p["targets"])]]


@on_both_servers
def test_counters_move_by_what_the_response_says(server, client):
    before = server.metrics()
    (answer,) = client.generate("count me", SAMPLING, SpeculationParams(proposers=["draft"]))
    change, stats = server.metrics() - before, answer.speculation
    assert change["generation_tokens_total"] == 60
    assert change["prompt_tokens_total"] == answer.usage.prompt_tokens
    assert change["target_passes_total"] == stats.target_steps
    assert change["spec_decode_num_draft_tokens_total"] == stats.drafted_tokens
    assert change["spec_decode_num_proposed_tokens_total"] == stats.drafted_tokens
    assert change["spec_decode_num_accepted_tokens_total"] == stats.accepted_tokens
    assert change["spec_decode_num_accepted_tokens_per_pos_total"] == stats.accepted_tokens
    assert change["time_to_first_token_seconds_count"] == change["request_success_total"] == 1
    assert change["draft_seconds_total"] > 0 < change["verify_seconds_total"]


@on_both_servers
def test_the_dashboard_the_alerts_and_the_docs_name_what_is_exported(server, client):
    client.generate("hi", SAMPLING)
    labels = {sample.name: set(sample.labels) for sample in server.samples()}
    for query in queries():
        assert set() < set(re.findall(r"specray:\w+", query)) <= labels.keys()
        for by, name in re.findall(r"by \((.*?)\)\(rate\((specray:\w+)", query):
            assert set(by.split(", ")) <= labels[name]
    documented = set(
        re.findall(r"^\| `(\w+)`", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    )
    assert documented == {re.sub("^specray:|_(bucket|count|sum)$", "", name) for name in labels}


def test_prometheus_accepts_every_query(tmp_path):
    need("promtool")
    expressions = [query.replace("$__rate_interval", "1m") for query in queries()]
    rules = [{"record": f"query:{i}", "expr": each} for i, each in enumerate(expressions)]
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": [{"name": "all", "rules": rules}]}))
    files = [tmp_path / "rules.yaml", ROOT / "deployments/alerts.yaml"]
    subprocess.run(["promtool", "check", "rules", *files], check=True)


def test_replicas_share_a_family_and_a_new_one_counts_as_a_restart():
    def replicas(*names):
        return {name: [CounterMetricFamily("specray:x", "", 3)] for name in names}

    exporter = MetricsExporter('a "model"')
    exporter.render(replicas("a", "b"), 0, False)
    lines = exporter.render(replicas("a", "c"), 0, False).decode().splitlines()
    assert lines.count("# TYPE specray:x_total counter") == 1
    assert r'specray:x_total{model_name="a \"model\"",replica="c"} 3.0' in lines
    assert r'specray:replica_restarts_total{model_name="a \"model\""} 1.0' in lines


def test_restarts_do_not_fall_when_a_replica_that_missed_a_scrape_answers_again():
    exporter, counts = MetricsExporter("m"), []
    for names in ["a", "b", "ab", "abc", "abd"]:
        page = exporter.render(dict.fromkeys(names, ()), 0, False).decode()
        counts.append(float(re.search(r"replica_restarts_total\{.*\} (.*)", page)[1]))
    assert counts == [0, 1, 1, 1, 1]


def test_no_counter_falls(server, client):
    def counters():
        counted = (s for s in server.samples() if s.name.endswith(("_total", "_count", "_sum")))
        return {(s.name, *s.labels.items()): s.value for s in counted}

    last = counters()
    for _ in client.stream("hi", SAMPLING):
        now = counters()
        assert [key for key, value in last.items() if now[key] < value] == []
        last = now
