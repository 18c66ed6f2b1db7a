"""Makes a flag of each field of a config, so that flags and files cannot drift apart."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import typer
from pydantic import BaseModel

CommandT = TypeVar("CommandT", bound=Callable[..., None])

SOURCE_FLAGS = "revision", "tokenizer", "download_dir"  # for every command that loads a model
# These take no value, and have a --no- form.
SWITCHES = "batch_invariant", "enforce_eager", "enable_prefix_caching", "log_requests"


def with_flags(config: type[BaseModel], *only: str) -> Callable[[CommandT], CommandT]:
    """For a command with `**flags`, which then gets each as text, or None if it is not given.

    A switch is a bool.
    """
    fields = config.model_fields

    def decorate(command: CommandT) -> CommandT:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        flags = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=_option(name, fields[name]),
            )
            for name in only or fields
            if name not in {parameter.name for parameter in own}
        ]
        command.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in own + flags}
        return command

    return decorate


def drop_unset(flags: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in flags.items() if value is not None}


def _option(name: str, field: Any) -> Any:
    if name in SWITCHES:
        return Annotated[bool | None, typer.Option(help=field.description, show_default=False)]
    default = (
        "" if field.default is None or field.default_factory else f" Default: {field.default}."
    )
    return Annotated[str | None, typer.Option(help=field.description + default, metavar="VALUE")]
