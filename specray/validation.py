"""Checks outside input against a pydantic model, and words what is wrong in one line."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from specray.errors import SpecrayError

ModelT = TypeVar("ModelT", bound=BaseModel)
_MAX_PROBLEMS = 3


class Strict(BaseModel):
    """An unknown key is an error: dropping it in silence would change what the user gets."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def parse(model: type[ModelT], values: object, error: type[SpecrayError]) -> ModelT:
    try:
        return model.model_validate(values)
    except ValidationError as invalid:
        problems = invalid.errors(include_url=False)[:_MAX_PROBLEMS]
        message = "; ".join(_describe(problem, model) for problem in problems)
        raise error(message, param=_find_param(problems[0], values)) from None


def _find_param(problem: Mapping[str, Any], values: object) -> str | None:
    """The path of the field at fault, as OpenAI writes it: `messages[0].content`.

    A location also names the arms of unions, so only the parts that are in the input count. A
    validator of several fields names the one at fault by raising a SpecrayError with `param`.
    """
    path, location = "", problem["loc"]
    for depth, part in enumerate(location):
        is_missing = problem["type"] == "missing" and depth == len(location) - 1
        if isinstance(values, list) and isinstance(part, int) and part < len(values):
            path, values = f"{path}[{part}]", values[part]
        elif isinstance(values, Mapping) and (part in values or is_missing or not depth):
            path, values = f"{path}.{_shorten(part)}", values.get(part)
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, SpecrayError) and cause.param:
        path += f".{cause.param}"
    return path.removeprefix(".") or None


def _shorten(part: object) -> str:
    """A key may be long, or not even Unicode."""
    return str(part)[:64].encode(errors="replace").decode()


def _describe(problem: Mapping[str, Any], model: type[BaseModel]) -> str:
    # Parts with brackets are pydantic's names for the arms of a union.
    where = ".".join(_shorten(part) for part in problem["loc"] if "[" not in str(part))
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(where, model.model_fields, n=1, cutoff=0.8)
        return f"{where} is not supported" + (f" (did you mean {close[0]}?)" if close else "")
    if problem["type"] == "missing":
        return f"{where} is required"
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    else:
        message = f"{problem['msg']}, not {reprlib.repr(problem['input'])}"
    return f"{where}: {message}" if where else message
