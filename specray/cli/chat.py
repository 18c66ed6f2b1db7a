import contextlib
import time
from collections.abc import Iterable
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from specray.address import parse_address
from specray.api.completion import Completion, join
from specray.api.params import SamplingParams, SpeculationParams
from specray.client import Client
from specray.errors import InvalidRequestError
from specray.validation import parse

_STYLES = {"target": "default", "draft": "green", "head": "green", "lookup": "cyan"}


def chat(
    address: Annotated[
        str, typer.Option(help="The server's gRPC address; grpcs://HOST:PORT for TLS.")
    ] = "127.0.0.1:9000",
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the answers repeatable.")] = None,
    speculation: Annotated[bool, typer.Option(help="Turn it off to compare.")] = True,
    show_drafts: Annotated[
        bool, typer.Option("--show-drafts", help="Colour each token by where it came from.")
    ] = False,
    model: Annotated[str | None, typer.Option(help="MODEL:PROFILE, to use a profile.")] = None,
    api_key: Annotated[str | None, typer.Option(help="Default: $SPECRAY_API_KEY.")] = None,
) -> None:
    """Talk to a running server. Ctrl-C cuts an answer short; Ctrl-D leaves."""
    given = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    sampling = parse(SamplingParams, given, InvalidRequestError)
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    messages = [{"role": "system", "content": system}] if system else []
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives input() line editing)
    if show_drafts:
        console.print(Text(" ").join(Text(name, style) for name, style in _STYLES.items()))
    target, tls = parse_address(address)
    with (
        Client(target, api_key=api_key, model=model, tls=tls) as client,
        contextlib.suppress(EOFError, KeyboardInterrupt),
    ):
        while True:
            question = {"role": "user", "content": input("> ")}
            if not question["content"].strip():
                continue
            pieces = client.stream(
                [*messages, question],
                sampling,
                SpeculationParams(enabled=speculation),
                trace=show_drafts,
            )
            try:
                messages += [question, {"role": "assistant", "content": _show(console, pieces)}]
            except InvalidRequestError as error:  # the conversation so far is kept
                console.print(str(error), style="red")
    console.print()


def _show(console: Console, stream: Iterable[Completion]) -> str:
    pieces, times = [], [time.perf_counter()]
    with contextlib.suppress(KeyboardInterrupt):
        for piece in stream:
            pieces.append(piece)
            times.append(time.perf_counter())
            parts = [(each.text, _STYLES.get(each.source, "")) for each in piece.origins]
            console.print(
                Text.assemble(*parts or [(piece.reasoning, "dim"), (piece.text, "")]), end=""
            )
    if not pieces:
        return ""
    (answer,) = join(pieces)
    num_tokens = len(answer.token_ids)
    figures = [f"{num_tokens} tokens", f"first after {times[1] - times[0]:.2f} s"]
    if len(pieces) > 1:
        rate = (num_tokens - len(pieces[0].token_ids)) / (times[-1] - times[1])
        figures.append(f"{rate:.1f} tokens/s")
    figures.append(f"{num_tokens / answer.speculation.target_steps:.2f} tokens per step")
    console.print(f"\n[{', '.join(figures)}]", style="dim")
    return answer.text
