import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from rich.console import Console
from rich.progress import Progress

from specray.bench import report
from specray.bench.keys import find_shared_keys
from specray.bench.remote import RemoteArm, parse_arm
from specray.bench.runs import Load, Run, compare
from specray.cli.outputs import name_reports, print_table
from specray.errors import ConfigError, SpecrayError
from specray.prompts import pick, read_prompts

NumberT = TypeVar("NumberT", int, float)

_ARM_HELP = (
    "[NAME=]URL [JSON]: an OpenAI, grpc:// or grpcs:// URL, and fields for its requests. The field "
    "api_key_env names a variable with its key. Repeatable; the others are compared with the first."
)


def bench(
    prompts: Annotated[Path, typer.Argument(help="JSON Lines, JSON, CSV or plain text.")],
    arm: Annotated[list[str], typer.Option(help=_ARM_HELP)] = ["http://127.0.0.1:8000/v1"],  # noqa: B006
    concurrency: Annotated[str, typer.Option(help="Requests at once, such as 1,8.")] = "",
    rate: Annotated[str, typer.Option(help="Arrivals a second, such as 0.5,2.")] = "",
    per_task: Annotated[int, typer.Option(min=1, help="Prompts of each task.")] = 4,
    max_tokens: Annotated[int, typer.Option(min=1, help="Tokens of each answer.")] = 64,
    temperature: Annotated[float, typer.Option(min=0)] = 0.0,
    repeats: Annotated[int, typer.Option(min=1, help="Times that all is run.")] = 3,
    output: Annotated[Path, typer.Option(help="Writes OUTPUT.json and .png.")] = Path("bench"),
) -> None:
    """Measure servers, or settings, side by side."""
    as_json, as_chart = name_reports(output, prompts)
    arms = _parse_arms(arm)
    loads = [Load(concurrency=each) for each in _numbers("--concurrency", concurrency, int)]
    loads += [Load(rate=each) for each in _numbers("--rate", rate, float)]
    loads, tasks = loads or [Load(concurrency=1)], defaultdict(list)
    for sample in pick(read_prompts(prompts), per_task):
        tasks[sample.task].append(sample.messages)
    settings = {"max_tokens": max_tokens, "temperature": temperature}

    runs: list[Run] = []
    total = repeats * len(loads) * len(tasks) * len(arms)
    try:
        asyncio.run(_gather(compare(arms, tasks, loads, settings, repeats), runs, total))
    except KeyboardInterrupt:
        typer.echo(f"Stopped after {len(runs)} of {total} runs.")
    if not runs:
        return
    for table in report.make_tables(runs):
        print_table(table)
    try:
        report.write_json(runs, settings, as_json)
        report.write_chart(runs, as_chart)
    except OSError as error:
        raise ConfigError(f"cannot write the report: {error}") from None
    typer.echo(f"Wrote {as_json} and {as_chart}")
    if errors := Counter((run.arm, error) for run in runs for error in run.errors):
        (name, cause), _ = errors.most_common(1)[0]
        raise SpecrayError(
            f"{errors.total()} request(s) failed and are in no figure, such as {name}'s: {cause}"
        )


def _parse_arms(texts: list[str]) -> list[RemoteArm]:
    arms = []
    for number, text in enumerate(texts, 1):
        try:
            arms.append(parse_arm(text))
        except ConfigError as error:
            raise ConfigError(f"--arm number {number}: {error}") from None
    if len({each.name for each in arms}) < len(arms):
        raise ConfigError("--arm: two arms have the same name; give each its own, as NAME=URL")
    for hosts in find_shared_keys((each.key, each.host) for each in arms):
        typer.echo(
            f"Warning: one API key goes to several hosts: {', '.join(hosts)}. Give each arm its "
            'own with {"api_key_env": "VARIABLE"}, or none with {"api_key_env": null}.',
            err=True,
        )
    return arms


async def _gather(coming: AsyncIterator[Run], runs: list[Run], total: int) -> None:
    # Redrawing it all the time would take from the cores that are being measured.
    with Progress(console=Console(stderr=True), auto_refresh=False) as progress:
        bar = progress.add_task("Measuring", total=total)
        async for run in coming:
            runs.append(run)
            progress.update(bar, advance=1, refresh=True)


def _numbers(flag: str, text: str, kind: Callable[[str], NumberT]) -> list[NumberT]:
    try:
        numbers = [kind(part) for part in text.split(",")] if text else []
    except ValueError:
        numbers = [kind("0")]
    if not all(0 < number < math.inf for number in numbers):
        raise ConfigError(f"{flag} takes positive numbers between commas, not {text!r}")
    return list(dict.fromkeys(numbers))
