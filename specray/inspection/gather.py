"""Resolves the settings as `specray serve` would on GPUs, and reads the facts off the result."""

from dataclasses import replace

from specray.api.templating.writer import PromptWriter
from specray.api.tokenizer import Tokenizer
from specray.config import ServeConfig
from specray.inspection.facts import Cache, Drafter, Facts, Format, Gpus, Template, Weights, Window
from specray.inspection.footprint import Footprint
from specray.inspection.memory import GPU_BYTES, count_gpus
from specray.models import hub
from specray.models.config import read_json
from specray.models.head_config import find_mtp
from specray.models.specs.fallback import FallbackSpec
from specray.models.specs.heads import HeadSpec
from specray.models.specs.model import Source
from specray.models.tokenizer_files import has_tokenizer, read_template
from specray.protocol.caches import FULL_CONTEXT, RECURRENT
from specray.resolve import resolve_with
from specray.resolved import ResolvedConfig
from specray.worker.settings import WorkerSettings

_DEFAULT_CONTEXT = 8192
_FLOAT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_DEFAULT_DTYPE = "bfloat16"


def gather(config: ServeConfig) -> Facts:
    """Raises what `serve` would raise before it downloads the weights."""
    unchecked = ["the weights' names and shapes"]

    def fetch_tokenizer(source: Source, model: Source) -> Tokenizer | None:
        if source == model and _holds_only_configs(model):
            unchecked.append(f"the tokenizer of {source.name}, which has none")
            return None
        return Tokenizer.fetch(source, model)

    num_ranks = config.tensor_parallel_size
    resolved, tokenizer = resolve_with(fetch_tokenizer, config, has_gpu=True, num_ranks=num_ranks)
    target, draft, spec = resolved.target, resolved.draft, resolved.target.model
    if not spec.is_native:
        unchecked.append("that transformers' module is right on the paged cache, as start-up tests")
    if not (dtype := _find_dtype(target)):
        dtype = _DEFAULT_DTYPE
        unchecked.append(f"the type of the floats, which config.json omits; {dtype} is assumed")
    float_bytes = _FLOAT_BYTES[dtype]
    draft_bytes = _FLOAT_BYTES[(draft and _find_dtype(draft)) or dtype]

    alone = replace(target, head=None)
    speculative_model = None
    if draft:
        size = draft.count_weight_bytes(draft_bytes)
        speculative_model = Drafter("draft model", draft.model.name, size)
    elif config.speculative_model:
        speculative_model = _describe_head(alone, target.head, float_bytes)
    context = config.max_model_len or min(spec.max_positions, _DEFAULT_CONTEXT)
    rank = Footprint(target, float_bytes, num_ranks)
    drafter = Footprint(draft, draft_bytes) if draft else None
    needed = {gb: count_gpus(rank, drafter, size, context) for gb, size in GPU_BYTES.items()}
    working_bytes = rank.count_overhead() + rank.count_peak()
    writer, notes = _load_template(resolved, tokenizer), resolved.notes
    if writer and not writer.lists_tools:
        notes.append("the chat template lists no tools, so specray puts them in the system prompt")
    return Facts(
        model=spec.name,
        revision=spec.revision,
        family=spec.model_type if isinstance(spec, FallbackSpec) else spec.family,
        native=spec.is_native,
        max_model_len=target.max_model_len,
        weights=Weights(
            _name_format(target) or dtype,
            spec.num_parameters,
            alone.count_weight_bytes(float_bytes),
        ),
        cache=_describe_cache(rank),
        own_drafter=_describe_head(alone, find_mtp(spec), float_bytes),
        speculative_model=speculative_model,
        template=_describe_template(writer) if writer else None,
        gpus=Gpus(needed, context, target.memory_fraction, working_bytes),
        notes=notes,
        unchecked=unchecked,
    )


def _holds_only_configs(source: Source) -> bool:
    """A repo on the hub or a folder with weights is the whole model, and must have a tokenizer."""
    folder = hub.folder_of(source)
    return not (source.revision or has_tokenizer(folder) or any(folder.glob("*.safetensors")))


def _find_dtype(settings: WorkerSettings) -> str | None:
    raw = read_json(hub.folder_of(settings.model) / "config.json")
    parts = raw.get("text_config") or {}, raw
    stored = [str(part.get(key)) for part in parts for key in ("dtype", "torch_dtype")]
    return next((name for name in (settings.dtype, *stored) if name in _FLOAT_BYTES), None)


def _name_format(settings: WorkerSettings) -> str | None:
    scheme = settings.model.scheme
    return (scheme.name or scheme.format) if scheme and scheme.format else settings.quantization


def _describe_cache(rank: Footprint) -> Cache:
    sizes = rank.count_caches(rank.settings.model.layers)
    full, state = sizes.pop(FULL_CONTEXT, 0), sizes.pop(RECURRENT, 0)
    return Cache(rank.num_ranks, full, [Window(*each) for each in sorted(sizes.items())], state)


def _describe_head(
    target: WorkerSettings, head: HeadSpec | None, float_bytes: int
) -> Drafter | None:
    if not head:
        return None
    both = replace(target, head=head).count_weight_bytes(float_bytes)
    kind = type(head).__name__.removesuffix("Spec").lower()
    return Drafter(kind, head.name, both - target.count_weight_bytes(float_bytes))


def _load_template(resolved: ResolvedConfig, tokenizer: Tokenizer | None) -> PromptWriter | None:
    spec = resolved.target.model
    if tokenizer:
        own, special_tokens = tokenizer.hf.chat_template, tokenizer.hf.special_tokens_map
    else:
        own, special_tokens = read_template(hub.folder_of(spec)), {"bos_token": "", "eos_token": ""}
    source = resolved.chat.template or own
    return PromptWriter(source, special_tokens, resolved.chat) if source else None


def _describe_template(writer: PromptWriter) -> Template:
    calls, reasoning = writer.tool_format, writer.reasoning_format
    return Template(
        Format(calls.name, parsed=True) if calls else Format("unknown", parsed=False),
        Format(reasoning.name, parsed=True) if reasoning else None,
    )
