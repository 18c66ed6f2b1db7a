"""The findings as a table, a config, JSON and a chart."""

import json
import re
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml
from rich import box
from rich.table import Table

from specray.advise.estimate import CONCURRENCIES, LEAST_SPEED_UP, Advice, Estimate
from specray.advise.study import Findings
from specray.printable import printable

FORMAT_VERSION = 1


def make_table(findings: Findings) -> Table:
    headings = "k", "tokens\nper step", "draft\ncost", "verify\ncost", "speed-\nup", "pays at"
    caption = (
        "Estimated for one request. Costs are in plain steps of "
        f"{findings.plain_step_s * 1e3:.1f} ms.\nPays at: requests at once, of 1 to "
        f"{CONCURRENCIES[-1]}, with a speed-up of {LEAST_SPEED_UP} or more."
    )
    table = Table("task", "proposer", "prompts", *headings, caption=caption, box=box.SIMPLE_HEAD)
    table.collapse_padding, table.pad_edge = True, False
    for advice in findings.advice:
        k, *figures = advice.best
        cells = [f"{figure:.2f}" for figure in (*figures, advice.best.speed_up)]
        labels = printable(advice.task), advice.proposer, str(advice.num_prompts), str(k)
        table.add_row(*labels, *cells, _format_verdict(advice))
    return table


def _format_verdict(advice: Advice) -> str:
    """Such as "1-4, 64": the stretches in which the chart's curve is above its dashed line."""
    stretches = groupby(advice.by_concurrency, lambda size: advice.by_concurrency[size].pays)
    paying = [list(sizes) for pays, sizes in stretches if pays]
    spans = [f"{sizes[0]}-{sizes[-1]}" if sizes[1:] else str(sizes[0]) for sizes in paying]
    return ", ".join(spans) or "never"


def make_config(findings: Findings) -> dict[str, Any]:
    """`auto` follows the load, which no fixed length does. Each task's profile learns apart."""
    paying: dict[str, list[str]] = {}
    for advice in findings.advice:
        profile = re.sub(r"[^\w.-]+", "-", advice.task)[:64]
        # Lookup costs nothing until it has a match, so it is never left out.
        useful = advice.pays_at or advice.proposer == "lookup"
        paying.setdefault(profile, []).extend([advice.proposer] if useful else [])
    profiles = {name: {"proposers": sorted(set(own))} for name, own in paying.items()}
    proposers = sorted({proposer for own in paying.values() for proposer in own})
    config: dict[str, Any] = {"model": findings.model, **findings.sources}
    if findings.speculative_model and {"draft", "head"} & set(proposers):
        config["speculative_model"] = findings.speculative_model
    config |= {"num_speculative_tokens": "auto", "proposers": proposers}
    return config | {"profiles": profiles} if len(profiles) > 1 else config


def format_config(findings: Findings) -> str:
    """YAML, with comments on what would otherwise surprise."""
    config = make_config(findings)
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    if "draft" in config["proposers"] and "speculative_model" not in config:
        text += "# Add the server's speculative_model, which its /status does not name.\n"
    if any(each.proposer == "lookup" and not each.pays_at for each in findings.advice):
        text += "# Lookup stays on where it gained little: it is free until it has a match.\n"
    return text


def write_json(findings: Findings, path: Path) -> None:
    def describe(estimate: Estimate) -> dict[str, float]:
        return {**estimate._asdict(), "speed_up": estimate.speed_up}

    def entry(advice: Advice) -> dict[str, Any]:
        return {
            "task": advice.task,
            "proposer": advice.proposer,
            "num_prompts": advice.num_prompts,
            "best": describe(advice.best),
            "pays_up_to": advice.pays_up_to,
            "pays_at": advice.pays_at,
            "by_length": list(map(describe, advice.by_length)),
            "by_concurrency": {size: describe(e) for size, e in advice.by_concurrency.items()},
        }

    content = {
        "version": FORMAT_VERSION,
        "model": findings.model,
        "vocabulary": findings.vocabulary,
        "plain_step_s": findings.plain_step_s,
        "advice": list(map(entry, findings.advice)),
        "skipped": findings.skipped,
        "config": make_config(findings),
    }
    path.write_text(json.dumps(content, indent=1) + "\n")


def write_chart(findings: Findings, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    by_length, by_load = figure.subplots(1, 2, sharey=True)
    tasks = list(dict.fromkeys(advice.task for advice in findings.advice))
    labels = []
    for advice in findings.advice:
        style: dict[str, Any] = {
            "color": f"C{tasks.index(advice.task) % 10}",
            "linestyle": ":" if advice.proposer == "lookup" else "-",
            "marker": ".x+^"[tasks.index(advice.task) // 10 % 4],  # there are only ten colours
        }
        lengths = [each.num_tokens for each in advice.by_length]
        labels.append(f"{printable(advice.task)}, {advice.proposer}".replace("$", r"\$"))
        by_length.plot(lengths, [each.speed_up for each in advice.by_length], **style)
        by_load.plot(CONCURRENCIES, [e.speed_up for e in advice.by_concurrency.values()], **style)
    by_length.set(xlabel="tokens per draft, one request", ylabel="estimated speed-up")
    by_load.set(xlabel="requests at once, at the best draft length", xscale="log")
    by_load.set_xticks(CONCURRENCIES, list(map(str, CONCURRENCIES)))
    by_load.minorticks_off()
    curves = list(by_length.lines)
    for axes in (by_length, by_load):
        axes.axhline(1, color="grey", linewidth=0.8)
        least = axes.axhline(LEAST_SPEED_UP, color="grey", linewidth=0.8, linestyle="--")
    labels.append(f"pays from {LEAST_SPEED_UP}")
    figure.legend([*curves, least], labels, loc="outside right upper", fontsize="small")
    figure.savefig(path, dpi=120)
