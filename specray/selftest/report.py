"""The self-test's findings, as tables and as JSON."""

import json
import platform
from collections import defaultdict
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from rich.table import Column, Table

from specray.printable import printable
from specray.protocol.checks import Check
from specray.selftest.findings import Checked, Finding, Place, Skipped, Timed

FORMAT_VERSION = 1
_KINDS = "kernel", "graph", "collective", "ranks", "speculation"
_PACKAGES = "specray", "torch", "triton"


def find_failures(findings: Sequence[Finding]) -> list[Checked]:
    return [each for each in findings if isinstance(each, Checked) and each.check.problem]


def make_check_table(findings: Sequence[Finding]) -> Table:
    by_place: dict[Place, list[Check]] = defaultdict(list)
    for each in findings:
        if isinstance(each, Checked):
            by_place[each.place].append(each.check)
    table = _start_table(*_KINDS)
    for place, checks in by_place.items():
        cells = (_summarize([check for check in checks if check.kind == kind]) for kind in _KINDS)
        table.add_row(*map(printable, place), *cells)
    return table


def make_timing_table(findings: Sequence[Finding]) -> Table:
    table = _start_table("plain step", "floor", "floors", "five tokens")
    for place, floor_s, plain_s, verify_s in (x for x in findings if isinstance(x, Timed)):
        times = (f"{each * 1e3:.2f} ms" for each in (plain_s, floor_s))
        ratios = f"{plain_s / floor_s:.2f}", f"{verify_s / plain_s:.2f} steps"
        table.add_row(*map(printable, place), *times, *ratios)
    return table


def list_notes(findings: Sequence[Finding]) -> list[str]:
    """A line for all that was skipped, and then for each failure."""
    skipped = (each for each in findings if isinstance(each, Skipped))
    notes = [f"Skipped {place.model} on {place.devices}: {reason}" for place, reason in skipped]
    for place, check in find_failures(findings):
        notes.append(
            f"FAILED {place.model} on {place.devices}: {check.kind} {check.name}: {check.problem}"
        )
    return [printable(note) for note in notes]


def write_json(findings: Sequence[Finding], devices: Sequence[str], path: Path) -> None:
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    report = {
        "version": FORMAT_VERSION,
        "passed": not find_failures(findings),
        "devices": list(devices),
        "versions": {"python": platform.python_version()}
        | {name: installed.get(name) for name in _PACKAGES},
    }
    for key, kind in ("checks", Checked), ("timings", Timed), ("skipped", Skipped):
        report[key] = [_flatten(each) for each in findings if isinstance(each, kind)]
    path.write_text(json.dumps(report, indent=2) + "\n")


def _start_table(*headers: str) -> Table:
    others = (Column(header, no_wrap=True) for header in ("on", *headers))
    return Table(Column("model", overflow="fold"), *others, box=None)


def _flatten(finding: Finding) -> dict[str, object]:
    own = finding.check._asdict() if isinstance(finding, Checked) else finding._asdict()
    own.pop("place", None)
    return finding.place._asdict() | own


def _summarize(checks: Sequence[Check]) -> str:
    if num_failed := sum(bool(check.problem) for check in checks):
        return "FAILED" if len(checks) == 1 else f"{num_failed} FAILED"
    return {0: "-", 1: "ok"}.get(len(checks), f"{len(checks)} ok")
