"""The findings as a table, a config, JSON and a chart."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from rich.table import Table

from specray.advise.estimate import CONCURRENCIES, Advice, Estimate
from specray.advise.study import Findings

FORMAT_VERSION = 1


def make_table(findings: Findings) -> Table:
    headings = "k", "tokens per step", "draft cost", "verify cost", "speed-up", "pays up to"
    caption = (
        "Estimated for one request. Costs are in plain steps of "
        f"{findings.plain_step_s * 1e3:.1f} ms."
    )
    table = Table("task", "prompts", "proposer", *headings, caption=caption)
    for advice in findings.advice:
        k, *figures = advice.best
        cells = [f"{figure:.2f}" for figure in (*figures, advice.best.speed_up)]
        limit = f"{advice.pays_up_to} at once" if advice.pays_up_to else "never"
        table.add_row(advice.task, str(advice.num_prompts), advice.proposer, str(k), *cells, limit)
    return table


def make_config(findings: Findings) -> dict[str, Any]:
    """`auto` follows the load, which no fixed length does. Each task's profile learns apart."""
    paying: dict[str, list[str]] = {}
    for advice in findings.advice:
        profile = re.sub(r"[^\w.-]+", "-", advice.task)[:64]
        # Lookup costs nothing until it has a match, so it is never left out.
        useful = advice.pays_up_to or advice.proposer == "lookup"
        paying.setdefault(profile, []).extend([advice.proposer] if useful else [])
    profiles = {name: {"proposers": sorted(set(own))} for name, own in paying.items()}
    proposers = sorted({proposer for own in paying.values() for proposer in own})
    config: dict[str, Any] = {"model": findings.model, **findings.sources}
    if "draft" in proposers or ("head" in proposers and findings.speculative_model):
        config["speculative_model"] = findings.speculative_model or "THE-SERVERS-DRAFT-MODEL"
    config |= {"num_speculative_tokens": "auto", "proposers": proposers}
    return config | {"profiles": profiles} if len(profiles) > 1 else config


def format_config(findings: Findings) -> str:
    return yaml.safe_dump(make_config(findings), sort_keys=False, allow_unicode=True)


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
    for advice in findings.advice:
        style: dict[str, Any] = {
            "color": f"C{tasks.index(advice.task) % 10}",
            "linestyle": ":" if advice.proposer == "lookup" else "-",
        }
        lengths = [each.num_tokens for each in advice.by_length]
        label = f"{advice.task}, {advice.proposer}".replace("$", r"\$")
        by_length.plot(lengths, [each.speed_up for each in advice.by_length], label=label, **style)
        by_load.plot(CONCURRENCIES, [e.speed_up for e in advice.by_concurrency.values()], **style)
    by_length.set(xlabel="tokens per draft, one request", ylabel="estimated speed-up")
    by_load.set(xlabel="requests at once, at the best draft length", xscale="log")
    by_load.set_xticks(CONCURRENCIES, list(map(str, CONCURRENCIES)))
    by_load.minorticks_off()
    for axes in (by_length, by_load):
        axes.axhline(1, color="grey", linewidth=0.8)
    figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(path, dpi=120)
