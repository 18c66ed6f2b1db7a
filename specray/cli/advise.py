from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from specray.address import parse_address
from specray.advise import report
from specray.advise.study import study
from specray.api.params import SamplingParams
from specray.cli.flags import SOURCE_FLAGS, drop_unset, with_flags
from specray.cli.outputs import name_reports, print_table
from specray.client import Client
from specray.config import EngineConfig
from specray.errors import ConfigError, InvalidRequestError, VocabularyError
from specray.printable import printable
from specray.prompts import pick, read_prompts
from specray.validation import parse


@with_flags(EngineConfig, *SOURCE_FLAGS, "chat_template")
def advise(
    prompts: Annotated[Path, typer.Argument(help="JSON Lines, JSON, CSV or plain text.")],
    model: Annotated[
        str | None, typer.Option(help="The target. Default: the default pair.")
    ] = None,
    speculative_model: Annotated[str | None, typer.Option(help="The draft model.")] = None,
    address: Annotated[
        str | None, typer.Option(help="Ask this gRPC server instead; grpcs://HOST:PORT for TLS.")
    ] = None,
    per_task: Annotated[int, typer.Option(min=1, help="Prompts to try of each task.")] = 8,
    max_tokens: Annotated[int, typer.Option(min=2, help="Tokens of each answer.")] = 64,
    temperature: Annotated[float, typer.Option(help="As your traffic has it.")] = 0.0,
    output: Annotated[Path, typer.Option(help="Writes OUTPUT.json and OUTPUT.png.")] = Path(
        "advice"
    ),
    **flags: str | None,
) -> None:
    """Estimate what speculation would gain on a sample of your prompts."""
    sources = drop_unset(flags)
    if address and (model or speculative_model or sources):
        raise ConfigError("give either --address or a model pair, not both")
    as_json, as_chart = name_reports(output, prompts)
    samples = list(pick(read_prompts(prompts), per_task))
    given = {"temperature": temperature, "max_tokens": max_tokens, "seed": 0}
    sampling = parse(SamplingParams, given, InvalidRequestError)

    with ExitStack() as stack:
        if address:
            target, tls = parse_address(address)
            subject, mismatch = stack.enter_context(Client(target, tls=tls)), None
        else:
            subject, mismatch = _load(model, speculative_model, sources)
        progress = stack.enter_context(Progress(console=Console(stderr=True)))
        bar = progress.add_task(f"Trying {len(samples)} prompts", total=len(samples))
        findings = study(
            subject, samples, sampling, lambda: progress.advance(bar), mismatch, sources
        )

    typer.echo(f"Vocabularies: {printable(findings.vocabulary)}")
    for line in findings.skipped:
        typer.echo(f"Skipped {printable(line)}")
    print_table(report.make_table(findings))
    typer.echo(f"\nA config for `specray serve --config`:\n\n{report.format_config(findings)}")
    if address:
        typer.echo("`model` is the served name. Keep the server's own, and its other settings.")
    try:
        report.write_json(findings, as_json)
        report.write_chart(findings, as_chart)
    except OSError as error:
        raise ConfigError(f"cannot write the report: {error}") from None
    typer.echo(f"Wrote {as_json} and {as_chart}")


def _load(model: str | None, draft: str | None, sources: dict[str, str]) -> tuple[Any, str | None]:
    """The pair, and why its draft model cannot draft, in which case lookup is tried."""
    from specray.advise.local import LocalPair

    try:
        pair = LocalPair(model, **sources, **({"speculative_model": draft} if draft else {}))
    except VocabularyError as error:
        return LocalPair(model, speculative_model=None, **sources), f"differ: {error}"
    return pair, None
