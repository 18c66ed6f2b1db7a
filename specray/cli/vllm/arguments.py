"""Reads the flags of `specray serve` as vLLM spells them, which typer cannot.

That is with underscores or dashes, shortened to any unique start, with several values, or with a
dot for one key of a JSON value.
"""

import argparse
import difflib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from specray.cli.flags import SWITCHES
from specray.cli.vllm.table import RULES
from specray.cli.vllm.translation import GROUPS, RENAMED, decode, read_object, spell
from specray.config import CommandConfig
from specray.errors import ConfigError

_SHORT_FORMS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "data_parallel_size": "-dp",
    "data_parallel_rank": "-dpn",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_size_local": "-dpl",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_multi_port_external_lb": "-dpm",
    "enable_expert_parallel": "-ep",
    "nnodes": "-n",
    "node_rank": "-r",
    "api_server_count": "-asc",
    "quantization": "-q",
    "speculative_config": "-sc",
    "compilation_config": "-cc",
    "attention_config": "-ac",
    "diffusion_config": "-dc",
    "optimization_level": "-O",
}
_TAKES = {  # by flag, as in the table
    **dict.fromkeys(["config", *CommandConfig.model_fields, *RENAMED, *GROUPS], "="),
    **dict.fromkeys([*SWITCHES, "enable_log_requests", "disable_log_requests"], ""),
    **dict.fromkeys(["served_model_name", "api_key"], "=..."),
    **{name: rule.takes for name, rule in RULES.items()},
}
_FLAG = re.compile(r"(--[\w-]+|-[a-zA-Z]+)((?:\.[\w+-]+)*)(=.*)?", re.ASCII | re.DOTALL)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def read_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """The flags that are given, by their names with underscores. A switch is a bool."""
    parser = _build_parser()
    words = list(_normalize(arguments))
    for flag in {m[1] + m[2] for word in words if (m := _FLAG.fullmatch(word)) and m[2]}:
        name, _, keys = flag.partition(".")
        long = next((each for each, short in _SHORT_FORMS.items() if short == name), name)
        parser.add_argument(flag, dest=f"{long.lstrip('-').replace('-', '_')}.{keys}")
    namespace, rest = parser.parse_known_args(words)
    given = vars(namespace)
    if unknown := [word for word in rest if word.startswith("-")]:
        if words[words.index(unknown[0]) - 2] == "--api-key" and not unknown[0].startswith("--"):
            raise ConfigError("--api-key takes one key")  # which must not be quoted
        _refuse_unknown(unknown[0].partition("=")[0])
    if len(models := {*rest, *([given["model"]] if "model" in given else [])}) > 1:
        raise ConfigError(f"give one model, not {len(models)}; is a value's flag missing?")
    given = {name: decode(value) if "." in name else value for name, value in given.items()}
    return nest(given | ({"model": models.pop()} if models else {}))


def nest(given: Mapping[str, Any]) -> dict[str, Any]:
    """Puts `name.key` into the JSON of `name`. A file's `no_name: true` becomes `name: false`."""
    nested = {name: value for name, value in given.items() if "." not in name}
    for name in [name for name in nested if name.startswith("no_")]:
        if _TAKES.get(name[3:]) == "" and isinstance(nested[name], bool):
            nested[name[3:]] = not nested.pop(name)
    for path in (name for name in given if "." in name):
        name, *keys = path.split(".")
        if _TAKES.get(name) != "=" or name == "config":
            _refuse_unknown(spell(path))
        inner = nested
        for key in [name, *keys[:-1]]:
            inner[key] = dict(read_object(name, inner.get(key, {})))
            inner = inner[key]
        inner[keys[-1]] = given[path]
    return nested


def _build_parser() -> _Parser:
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    for name, takes in _TAKES.items():
        if "." in name:
            continue
        flags = [spell(name), *([_SHORT_FORMS[name]] if name in _SHORT_FORMS else [])]
        if not takes:
            parser.add_argument(*flags, action=argparse.BooleanOptionalAction)
        elif name == "hf_token":  # without a value, it stands for the stored token
            parser.add_argument(*flags, nargs="?", const=True)
        else:
            parser.add_argument(*flags, nargs=None if takes == "=" else "+")
    return parser


def _normalize(arguments: Sequence[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        if match := _FLAG.fullmatch(word):
            word = match[1].replace("_", "-") + word[match.end(1) :]
        name = word.removeprefix("--").replace("-", "_")
        if word.startswith("--") and name in CommandConfig.model_fields and _TAKES[name]:
            values = list(itertools.islice(words, 1))
            # A key or a name may start with a dash, which argparse would take for a flag.
            if values and values[0].startswith("-") and not _is_known_flag(values[0]):
                yield f"{word}={values[0]}"
            else:
                yield from [word, *_normalize(values)]
        elif word != "--":
            yield word


def _is_known_flag(word: str) -> bool:
    flag = word.partition("=")[0].partition(".")[0]
    name = flag.removeprefix("--").replace("-", "_").removeprefix("no_")
    return name in _TAKES or flag in _SHORT_FORMS.values()


def _refuse_unknown(flag: str) -> NoReturn:
    close = difflib.get_close_matches(flag, map(spell, _TAKES), n=1, cutoff=0.8)
    advice = f"did you mean {close[0]}?" if close else "`specray serve --help` lists the flags"
    raise ConfigError(f"{flag[:64]} is not supported; {advice}")
