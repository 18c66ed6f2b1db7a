"""The facts, as lines for people and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from specray.inspection.facts import FORMAT_VERSION, Cache, Facts, Format, Gpus
from specray.printable import printable


def format_json(facts: Facts) -> str:
    return json.dumps({"version": FORMAT_VERSION, "servable": True, **asdict(facts)}, indent=1)


def format_refusal(model: str, reason: str) -> str:
    content = {"version": FORMAT_VERSION, "servable": False, "model": model, "reason": reason}
    return json.dumps(content, indent=1)


def format_text(facts: Facts) -> str:
    rows = [f"{label:13}{printable(text)}" for label, text in _list_rows(facts)]
    return "\n".join([*rows, "As far as its configs can tell, `specray serve` takes this model."])


def _list_rows(facts: Facts) -> Iterator[tuple[str, str]]:
    weights, own = facts.weights, facts.own_drafter
    yield "Model", facts.model + (f" at {facts.revision}" if facts.revision else "")
    yield "Family", f"{facts.family}, {'native' if facts.native else 'through transformers'}"
    yield "Context", f"{facts.max_model_len:,} tokens"
    count = f"{weights.num_parameters / 1e9:,.2f} billion parameters"
    yield "Weights", f"{weights.format}, about {_size(weights.bytes)} for {count}"
    yield from _list_cache_rows(facts.cache)
    yield "Own drafter", f"{own.kind.upper()}, about {_size(own.bytes)}" if own else "none"
    if drafter := facts.speculative_model:
        yield "Drafter", f"{drafter.name} fits: {drafter.kind}, about {_size(drafter.bytes)}"
    if template := facts.template:
        yield "Tool calls", _describe(template.tools)
        yield "Reasoning", _describe(template.reasoning)
    else:
        yield "Template", "none found; chat messages need one, as from --chat-template"
    yield from _list_gpu_rows(facts.gpus)
    yield from (("Note", note) for note in facts.notes)
    yield from (("Not checked", each) for each in facts.unchecked)


def _list_cache_rows(cache: Cache) -> Iterator[tuple[str, str]]:
    where = f" on the fullest of {cache.num_ranks} ranks" if cache.num_ranks > 1 else ""
    yield "Cache", f"{_size(cache.bytes_per_token)} a token{where}"
    for window in cache.windows:
        yield "", f"and {_size(window.bytes_per_token)} for each of the last {window.tokens:,}"
    state = cache.state_bytes_per_request
    yield "State", f"{_size(state)} a request{where}" if state else "none"


def _list_gpu_rows(gpus: Gpus) -> Iterator[tuple[str, str]]:
    counts = (
        f"{count} of {size} GB" if count else f"does not fit on {size} GB"
        for size, count in gpus.needed.items()
    )
    yield "GPUs", ", ".join(counts)
    cache, working = f"{gpus.context:,} tokens", _size(gpus.working_bytes)
    yield "", f"using {gpus.memory_share:.0%} of each, to cache {cache}, with {working} to work in"


def _describe(format: Format | None) -> str:
    if not format:
        return "none"
    return format.name if format.parsed else f"{format.name}, which specray cannot parse"


def _size(num_bytes: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if num_bytes >= size:
            return f"{num_bytes / size:,.1f} {unit}"
    return f"{num_bytes} bytes"
