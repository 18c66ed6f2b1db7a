"""The arithmetic, on made-up runs."""

import json

import pytest

from specray.bench import report
from specray.bench.arm import RequestTiming, Totals
from specray.bench.figures import OVERALL, measure, ratios, summarise
from specray.bench.runs import Load, Run

ALONE = Load(concurrency=1)


def make_run(task, repeat, decode_s, arm="a"):
    return Run(
        arm, ALONE, task, repeat, 9, [RequestTiming(1, 1 + decode_s, 1, 11, 50, 0, 6)], [], None
    )


def test_decoding_starts_after_the_first_chunk_and_end_to_end_does_not():
    readings = [RequestTiming(2, 4, 3, 23, 100, 40, 12), RequestTiming(1, 1, 1, 1, 30, 0, 1)]
    figures = measure(Run("a", ALONE, "t", 0, 6, readings, [], Totals(13, 4.5, 0.5)))
    assert figures == pytest.approx(
        {
            "first_token_s": 1.5,
            "first_token_p99_s": 1.99,
            "decode_s": 2,
            "token_s": 0.1,
            "token_p99_s": 0.1,
            "decode_tokens_per_s": 10,
            "end_to_end_s": 2.5,
            "end_to_end_tokens_per_s": (23 / 4 * 1) ** 0.5,
            "total_tokens_per_s": 4,
            "prefill_tokens_per_s": 30,
            "cached_share": 40 / 130,
            "tokens_per_step": 2,
            "target_passes": 13,
            "draft_share": 0.1,
        }
    )


def test_the_spread_is_over_the_repeats_of_the_tasks_geometric_mean():
    times = {"x": (1, 2, 1), "y": (4, 8, 1)}
    rows = summarise([make_run(task, i, times[task][i]) for i in range(3) for task in times])
    assert [row.task for row in rows] == ["x", "y", OVERALL]
    assert rows[2].figures["decode_tokens_per_s"] == pytest.approx((5, 2.5, 10))


def test_an_interrupted_comparison_with_failures_is_still_reported(tmp_path):
    failed = make_run("$x_$", 0, 1, "b")._replace(readings=[], errors=["refused"])
    runs = [make_run("$x_$", 0, 1), failed, make_run("y", 0, 2)]
    report.write_json(runs, {}, tmp_path / "a.json")
    report.write_chart(runs, tmp_path / "a.png")
    content = json.loads((tmp_path / "a.json").read_text())
    assert (content["version"], content["runs"][1]["errors"]) == (1, ["refused"])
    assert next(report.make_tables(runs)).row_count == len(content["rows"]) == 4


def test_ratios_are_taken_repeat_by_repeat_so_that_a_slow_spell_cancels(tmp_path):
    times = {"plain": (2, 30, 8), "fast": (1, 10, 2)}
    runs = [make_run("x", i, times[arm][i], arm) for i in range(3) for arm in times]
    (row,) = ratios(runs)
    assert (row.arm, row.figures["decode_tokens_per_s"]) == ("fast", pytest.approx((3, 2, 4)))
    _, table = report.make_tables(runs)
    assert "plain" in table.title
    assert list(table.columns[2].cells) == ["3.00x (2.00-4.00)"]
    report.write_json(runs, {}, tmp_path / "a.json")
    content = json.loads((tmp_path / "a.json").read_text())
    assert content["baseline"] == "plain"
    assert content["ratios"][0]["figures"]["first_token_s"] == {"median": 1, "low": 1, "high": 1}


def test_the_overall_ratio_is_the_tasks_geometric_mean():
    times = {("x", "a"): 2, ("x", "b"): 1, ("y", "b"): 1, ("y", "a"): 8}
    rows = ratios([make_run(task, 0, seconds, arm) for (task, arm), seconds in times.items()])
    speeds = {row.task: row.figures["decode_tokens_per_s"].median for row in rows}
    assert speeds == pytest.approx({"x": 2, "y": 8, OVERALL: 4})


def test_a_run_with_a_failure_or_without_a_partner_has_no_ratio():
    runs = [make_run("x", 0, 2), make_run("x", 0, 1, "b")]
    runs += [make_run("x", 1, 9)._replace(errors=["refused"]), make_run("x", 1, 1, "b")]
    (row,) = ratios([*runs, make_run("x", 2, 5, "b")])
    assert row.figures["decode_tokens_per_s"] == pytest.approx((2, 2, 2))
