import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import Progress

from specray.api.params import SamplingParams
from specray.cli.flags import SOURCE_FLAGS, drop_unset, with_flags
from specray.config import EngineConfig
from specray.errors import ConfigError, InvalidRequestError
from specray.prompts import read_prompts
from specray.validation import parse


@with_flags(EngineConfig, *SOURCE_FLAGS, "chat_template")
def train_head(
    model: Annotated[str, typer.Argument(help="The target: a hub name or a folder.")],
    prompts: Annotated[Path, typer.Argument(help="JSON Lines, JSON, CSV or plain text.")],
    output: Annotated[Path, typer.Option(help="A new or empty folder.")] = Path("head"),
    kind: Annotated[
        Literal["medusa", "dspark", "dflash"], typer.Option(help="The kind of head.")
    ] = "medusa",
    num_heads: Annotated[int, typer.Option(min=1, max=8, help="The longest draft.")] = 3,
    num_answers: Annotated[int, typer.Option(min=1, help="To each prompt.")] = 4,
    max_tokens: Annotated[int, typer.Option(min=2, help="Tokens of each answer.")] = 128,
    temperature: Annotated[float, typer.Option(help="Of the answers.")] = 0.8,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the answers.")] = 6,
    **flags: str | None,
) -> None:
    """Fit a drafting head to a model's own answers to your prompts."""
    samples, sources = read_prompts(prompts), drop_unset(flags)
    given = {"n": num_answers, "max_tokens": max_tokens, "temperature": temperature}
    sampling = parse(SamplingParams, given, InvalidRequestError)
    try:
        output.mkdir(parents=True, exist_ok=True)
        if any(output.iterdir()):
            raise ConfigError(f"--output: {output} is not empty")
    except OSError as error:
        raise ConfigError(f"--output: {error}") from None

    from specray.train.answers import Teacher
    from specray.train.course import collect, train

    teacher = Teacher(model, **sources)
    with Progress(console=Console(stderr=True)) as progress:
        data = collect(teacher, kind, samples, sampling, progress)
        head = train(teacher, kind, data, num_heads, epochs, progress)
    unit = "Head" if kind == "medusa" else "Token"
    for number, accuracy in enumerate(head.accuracies, 1):
        typer.echo(f"{unit} {number}: {accuracy:.1%} right on held-out prompts")
    head.save(output)
    same = "".join(f" --{name.replace('_', '-')} {shlex.quote(x)}" for name, x in sources.items())
    typer.echo(f"Serve it with: specray serve {model}{same} --speculative-model {output}")
