from typing import Annotated

import typer

from specray.cli.flags import SOURCE_FLAGS, drop_unset, with_flags
from specray.config import ServeConfig
from specray.errors import ConfigError
from specray.inspection import report
from specray.validation import parse

_CHAT_FLAGS = "chat_template", "tool_call_parser", "reasoning_parser"
_SIZE_FLAGS = (
    *("dtype", "quantization", "kv_cache_dtype"),
    *("max_model_len", "max_num_seqs", "gpu_memory_utilization"),
)


@with_flags(
    ServeConfig,
    "speculative_model",
    *SOURCE_FLAGS,
    *_CHAT_FLAGS,
    *_SIZE_FLAGS,
    "tensor_parallel_size",
)
def inspect(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    **flags: str | None,
) -> None:
    """Say from its configs whether a model can be served, and what it needs."""
    from specray.inspection.gather import gather

    try:
        facts = gather(parse(ServeConfig, {"model": model, **drop_unset(flags)}, ConfigError))
    except ConfigError as error:
        if as_json:
            typer.echo(report.format_refusal(model, str(error)))
        raise
    typer.echo(report.format_json(facts) if as_json else report.format_text(facts))
