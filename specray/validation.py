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
        raise error("; ".join(_describe(problem, model) for problem in problems)) from None


def _describe(problem: Mapping[str, Any], model: type[BaseModel]) -> str:
    # Parts with brackets are pydantic's names for the arms of a union.
    parts = [str(part)[:64] for part in problem["loc"] if "[" not in str(part)]
    where = ".".join(parts).encode(errors="replace").decode()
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
