"""The runs as a table, JSON and charts."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from specray.bench.figures import COMPARED, OVERALL, Row, Spread, ratios, summarise
from specray.bench.runs import Run
from specray.printable import printable

FORMAT_VERSION = 1

# By figure: its heading, and the factor to that unit.
_COLUMNS = {
    "first_token_s": ("first token s", 1),
    "token_s": ("token ms", 1e3),
    "token_p99_s": ("p99", 1e3),
    "decode_tokens_per_s": ("decode tok/s", 1),
    "end_to_end_tokens_per_s": ("end to end", 1),
    "total_tokens_per_s": ("total", 1),
    "prefill_tokens_per_s": ("prefill", 1),
    "cached_share": ("cached %", 100),
    "tokens_per_step": ("tok/step", 1),
    "draft_share": ("draft %", 100),
    "target_passes": ("passes", 1),
}
_CHARTED = {
    "decode_tokens_per_s": "tokens/s for each user, decoding",
    "total_tokens_per_s": "tokens/s in total, end to end",
    "first_token_s": "seconds to the first token",
}


def make_tables(runs: Sequence[Run]) -> Iterator[Table]:
    """For each load, the figures, and with several arms their ratios."""
    rows, compared = summarise(runs), ratios(runs)
    for load in dict.fromkeys(row.load for row in rows):
        own = [row for row in rows if row.load == load]
        names = [n for n in _COLUMNS if any(n in r.figures and r.figures[n].high for r in own)]
        table = Table("task", "arm", *(_COLUMNS[n][0] for n in names), box=box.SIMPLE_HEAD)
        table.title, table.caption = str(load), "Medians of the repeats, and half their range"
        for row in own:
            cells = (_format(row.figures.get(name), _COLUMNS[name][1]) for name in names)
            table.add_row(printable(row.task), printable(row.arm), *cells)
        yield table
        if own := [row for row in compared if row.load == load and row.figures]:
            yield _make_ratio_table(own, runs[0].arm)


def _make_ratio_table(rows: Sequence[Row], baseline: str) -> Table:
    table = Table("task", "arm", *(_COLUMNS[name][0] for name in COMPARED), box=box.SIMPLE_HEAD)
    table.title = f"{rows[0].load}, as a multiple of {printable(baseline)}"
    table.caption = "Medians of the repeats' ratios, and their range"
    for row in rows:
        cells = (_format_ratio(row.figures.get(name)) for name in COMPARED)
        table.add_row(printable(row.task), printable(row.arm), *cells)
    return table


def _format_ratio(spread: Spread | None) -> str:
    if spread is None:
        return ""
    text = f"{spread.median:.2f}x"
    return text if spread.high == spread.low else f"{text} ({spread.low:.2f}-{spread.high:.2f})"


def _format(spread: Spread | None, factor: float) -> str:
    if spread is None:
        return ""
    value = spread.median * factor
    text = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    if spread.high == spread.low or not spread.median:
        return text
    return f"{text} ±{(spread.high - spread.low) / 2 / spread.median:.0%}"


def write_json(runs: Sequence[Run], settings: Mapping[str, Any], path: Path) -> None:
    content = {
        "settings": settings,
        "rows": summarise(runs),
        "baseline": runs[0].arm,
        "ratios": ratios(runs),
        "runs": runs,
    }
    path.write_text(json.dumps({"version": FORMAT_VERSION, **_plain(content)}, indent=1) + "\n")


def _plain(value: Any) -> Any:
    """json would write a named tuple as a list."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def write_chart(runs: Sequence[Run], path: Path) -> None:
    """Each figure by load, and by task at the first load. Whiskers span the repeats."""
    from matplotlib.figure import Figure

    rows = summarise(runs)
    overall = max(rows, key=lambda row: row.task == OVERALL).task
    by_load = [(str(row.load), row) for row in rows if row.task == overall]
    by_task = [(row.task, row) for row in rows if row.load == rows[0].load]
    figure = Figure(figsize=(14, 8), layout="constrained")
    arms = list(dict.fromkeys(row.arm for row in rows))
    for strip, points in zip(figure.subplots(2, len(_CHARTED)), (by_load, by_task), strict=True):
        for axes, (name, title) in zip(strip, _CHARTED.items(), strict=True):
            _draw_bars(axes, points, arms, name)
            axes.set_title(title)
    figure.axes[0].legend()
    figure.savefig(path, dpi=110)


def _draw_bars(axes: Any, points: list[tuple[str, Row]], arms: list[str], name: str) -> None:
    labels, width = list(dict.fromkeys(label for label, _ in points)), 0.8 / len(arms)
    for number, arm in enumerate(arms):
        own = {x: row.figures[name] for x, row in points if row.arm == arm and name in row.figures}
        places = [labels.index(label) - 0.4 + (number + 0.5) * width for label in own]
        spreads = own.values()
        whiskers = [s.median - s.low for s in spreads], [s.high - s.median for s in spreads]
        heights = [spread.median for spread in spreads]
        axes.bar(places, heights, width, yerr=whiskers, label=arm.replace("$", r"\$"))
    axes.set_xticks(range(len(labels)), labels, rotation=20, ha="right", parse_math=False)
