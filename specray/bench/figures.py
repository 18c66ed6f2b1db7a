"""From runs to figures, and their spread over the repeats."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np

from specray.bench.runs import Load, Run

OVERALL = "(all tasks)"
COMPARED = ("decode_tokens_per_s", "end_to_end_tokens_per_s", "total_tokens_per_s", "first_token_s")


class Spread(NamedTuple):
    median: float
    low: float
    high: float


class Row(NamedTuple):
    load: Load
    task: str
    arm: str
    figures: dict[str, Spread]


def measure(run: Run) -> dict[str, float]:
    """Only the figures that the run gives. A request's decoding starts at its first token."""
    if not (readings := run.readings):
        return {}
    firsts = [each.first_s for each in readings]
    figures = {
        "first_token_s": median(firsts),
        "first_token_p99_s": float(np.percentile(firsts, 99)),
        "end_to_end_s": median(each.last_s for each in readings),
        "end_to_end_tokens_per_s": geometric_mean(each.tokens / each.last_s for each in readings),
        "total_tokens_per_s": sum(each.tokens for each in readings) / run.seconds,
    }
    if decoded := [r for r in readings if r.tokens > r.first_tokens and r.last_s > r.first_s]:
        paces = [(r.last_s - r.first_s) / (r.tokens - r.first_tokens) for r in decoded]
        figures["decode_s"] = median(each.last_s - each.first_s for each in decoded)
        figures["token_s"], figures["token_p99_s"] = np.percentile(paces, [50, 99]).tolist()
        figures["decode_tokens_per_s"] = 1 / geometric_mean(paces)
    prompt_tokens = sum(each.prompt_tokens or 0 for each in readings)
    cached = sum(each.cached_tokens or 0 for each in readings)
    if prompt_tokens:
        figures["cached_share"] = cached / prompt_tokens
    if prompt_tokens > cached and run.load.concurrency == 1:
        figures["prefill_tokens_per_s"] = (prompt_tokens - cached) / sum(firsts)
    if stepped := [(r.tokens - 1, r.steps - 1) for r in readings if r.steps and r.steps > 1]:
        tokens, steps = np.sum(stepped, axis=0).tolist()  # less the prefill's
        figures["tokens_per_step"] = tokens / steps
    if (totals := run.totals) and totals.verify_s > 0:
        figures["target_passes"] = totals.target_passes
        figures["draft_share"] = totals.draft_s / (totals.draft_s + totals.verify_s)
    return figures


def summarise(runs: Sequence[Run]) -> list[Row]:
    return _make_rows(runs, measure)


def ratios(runs: Sequence[Run]) -> list[Row]:
    """Each other arm's figures over the first arm's.

    They are divided repeat by repeat, so that a slow spell which hit both arms cancels out. A run
    with a failed request has no ratio, since the arms then answered different prompts.
    """
    baseline = runs[0].arm
    baselines = {(run.load, run.task, run.repeat): run for run in runs if run.arm == baseline}

    def divide(run: Run) -> dict[str, float]:
        other = baselines.get((run.load, run.task, run.repeat))
        if other is None or run.errors or other.errors:
            return {}
        own, base = measure(run), measure(other)
        return {name: own[name] / base[name] for name in COMPARED if name in own and name in base}

    return _make_rows([run for run in runs if run.arm != baseline], divide)


def _make_rows(runs: Sequence[Run], figures_of: Callable[[Run], dict[str, float]]) -> list[Row]:
    """A row for each task, and with several, for their geometric mean."""
    loads, tasks, arms = (
        list(dict.fromkeys(getattr(run, name) for run in runs)) for name in ("load", "task", "arm")
    )
    cells: dict[tuple[Load, str, str], list[dict[str, float]]] = defaultdict(list)  # by repeat
    for run in runs:
        cells[run.load, run.task, run.arm].append(figures_of(run))
    rows = []
    for load in loads:
        for arm in arms if len(tasks) > 1 else ():
            by_repeat = zip(*(cells[load, task, arm] for task in tasks), strict=False)
            cells[load, OVERALL, arm] = list(map(_over_tasks, by_repeat))
        rows += [
            Row(load, task, arm, _spreads(repeats))
            for task in (*tasks, OVERALL)
            for arm in arms
            if (repeats := cells[load, task, arm])
        ]
    return rows


def _over_tasks(tasks: Sequence[dict[str, float]]) -> dict[str, float]:
    """Shares may be 0, so get a plain mean."""
    columns = {name: [task[name] for task in tasks if name in task] for name in tasks[0]}
    return {
        name: float(np.mean(values)) if name.endswith("_share") else geometric_mean(values)
        for name, values in columns.items()
        if len(values) == len(tasks)
    }


def _spreads(repeats: Sequence[dict[str, float]]) -> dict[str, Spread]:
    columns = defaultdict(list)
    for figures in repeats:
        for name, value in figures.items():
            columns[name].append(value)
    return {name: Spread(median(each), min(each), max(each)) for name, each in columns.items()}
