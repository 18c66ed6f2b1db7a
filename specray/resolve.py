"""Reads the models' configs and tokenizers, and fills in the settings that depend on them.

Whatever can be refused without the weights is refused here, before any worker starts. Each hub name
is pinned to a commit once, and every process loads that.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from specray.api.defaults import resolve_defaults
from specray.api.templating.settings import resolve_chat
from specray.api.tokenizer import Tokenizer
from specray.config import EngineConfig
from specray.errors import ConfigError, VocabularyError
from specray.models import hub
from specray.models.config import read_spec
from specray.models.head_config import find_mtp, read_head
from specray.models.specs.gemma import GemmaSpec
from specray.models.specs.heads import HeadSpec
from specray.models.specs.mla import MlaSpec
from specray.models.specs.model import ModelSpec, Source
from specray.models.tokenizer_files import has_tokenizer
from specray.printable import printable
from specray.protocol.jobs import Speculation
from specray.resolved import RequestDefaults, ResolvedConfig
from specray.worker.settings import WorkerSettings

logger = logging.getLogger(__name__)

TokenizerT = TypeVar("TokenizerT", bound=Tokenizer | None)

_BATCH_LIMITS = {"cpu": (32, 256), "cuda": (256, 2048)}  # requests, tokens
_HOST_MEMORY_FRACTION = 0.5
_LEAST_QUANTIZED = 10**7  # parameters; fewer are read from the processor's cache, and gain nothing
_MOST_PADDING = 1024  # rows by which the embeddings of two models with one tokenizer may differ


def resolve(
    config: EngineConfig, has_gpu: bool, num_ranks: int = 1, num_replicas: int = 1
) -> tuple[ResolvedConfig, Tokenizer]:
    resolved, tokenizer = resolve_with(Tokenizer.fetch, config, has_gpu, num_ranks, num_replicas)
    for note in resolved.notes:
        logger.warning(printable(note))
    return resolved, tokenizer


def resolve_with(
    fetch_tokenizer: Callable[[Source, Source], TokenizerT],  # takes its source and its model's
    config: EngineConfig,
    has_gpu: bool,
    num_ranks: int = 1,
    num_replicas: int = 1,
) -> tuple[ResolvedConfig, TokenizerT]:
    """Where `fetch_tokenizer` gives None, the config alone is checked."""
    device, chat = choose_device(config, has_gpu), resolve_chat(config)
    source = hub.pin(config.model, config.revision, config.download_dir)
    spec = _read_model(source)
    if spec.scheme and spec.scheme.format == config.quantization:
        logger.warning("quantization changes nothing here: the weights are stored in that format.")
        config = config.model_copy(update={"quantization": "none"})
    _check_settings(config, spec, num_ranks)
    _check_arithmetic(config, spec)
    if config.tokenizer and config.tokenizer != config.model:
        spec = replace(spec, tokenizer=hub.pin(config.tokenizer, None, config.download_dir))
    tokenizer = fetch_tokenizer(spec.tokenizer or source, source)
    defaults = RequestDefaults()
    if isinstance(tokenizer, Tokenizer):
        defaults = resolve_defaults(config, tokenizer, chat)
    max_model_len = config.max_model_len or spec.max_positions
    num_seqs, num_tokens = _BATCH_LIMITS[device]
    num_tokens = config.max_num_batched_tokens or max(num_tokens, config.max_num_seqs or 0)
    host_fraction = _HOST_MEMORY_FRACTION / num_replicas
    target = WorkerSettings(
        model=_apply_tokenizer(spec, tokenizer),
        device=device,
        dtype=_choose_dtype(config, device, spec),
        block_size=config.block_size,
        max_model_len=min(max_model_len, config.kv_cache_tokens or max_model_len),
        max_num_seqs=config.max_num_seqs or min(num_seqs, num_tokens),
        max_num_batched_tokens=num_tokens,
        memory_fraction=config.gpu_memory_utilization if device == "cuda" else host_fraction,
        rejection=config.acceptance == "rejection",
        quantization=None if config.quantization == "none" else config.quantization,
        activation_dtype=config.activation_dtype,
        kv_cache_dtype=config.kv_cache_dtype,
        batch_invariant=config.batch_invariant,
        enforce_eager=config.enforce_eager,
        checks_at_start=device == "cuda",
    )
    proposers, drafter = _choose_proposers(config, target.model)
    draft = None
    if isinstance(drafter, HeadSpec):
        _check_ranks(drafter.model, num_ranks)
        if not tokenizer:  # with one, `read_head` has checked that the head has all its tokens
            _check_vocabularies(target.model, None, drafter.model, None)
        format = _draft_quantization(config, device, drafter.num_parameters)
        target = replace(target, head=drafter, head_quantization=format)
    elif drafter:
        draft_spec = _read_model(drafter)
        shares_tokenizer = config.tokenizer and not has_tokenizer(hub.folder_of(drafter))
        own = None if shares_tokenizer else fetch_tokenizer(drafter, drafter)
        _check_vocabularies(target.model, tokenizer, draft_spec, own)
        draft = _resolve_draft(config, target, _apply_tokenizer(draft_spec, own or tokenizer))
    length = config.num_speculative_tokens
    speculation = Speculation(proposers, None if length == "auto" else length)
    least = config.kv_cache_tokens or config.max_model_len or min(max_model_len, 512)
    max_step_s = config.max_step_ms / 1000 if config.max_step_ms else None
    sizes = config.kv_cache_tokens, least, config.lookup_store_tokens
    resolved = ResolvedConfig(
        target, draft, speculation, *sizes, max_step_s, chat, defaults, config.enable_prefix_caching
    )
    return resolved, tokenizer


def choose_device(config: EngineConfig, has_gpu: bool) -> str:
    if config.device == "cuda" and not has_gpu:
        raise ConfigError("device is cuda, but there is no GPU; use --device cpu")
    device = "cuda" if has_gpu and config.device != "cpu" else "cpu"
    for name in ("activation_dtype", "kv_cache_dtype"):
        if device == "cpu" and getattr(config, name) == "fp8":
            raise ConfigError(f"{name} is fp8, which needs a GPU")
    return device


def count_most_ranks(spec: ModelSpec) -> int:
    return spec.num_heads if spec.is_native else 1


def _read_model(source: Source) -> ModelSpec:
    folder = hub.folder_of(source)
    hub.read_index(folder)  # refuses a bad one
    return replace(read_spec(source.name, folder), download_dir=source.download_dir)


def _apply_tokenizer(spec: ModelSpec, tokenizer: Tokenizer | None) -> ModelSpec:
    if not tokenizer:
        return spec
    vocab_size = min(spec.vocab_size, tokenizer.size)
    return replace(spec, vocab_size=vocab_size, eos_ids=tuple(tokenizer.eos_ids))


def _check_settings(config: EngineConfig, spec: ModelSpec, num_ranks: int) -> None:
    _check_ranks(spec, num_ranks)
    if spec.scheme and spec.scheme.format and config.quantization != "none":
        raise ConfigError(f"{spec.name} is quantized already; leave out --quantization")
    if (config.max_model_len or 0) > spec.max_positions:
        raise ConfigError(
            f"max_model_len is {config.max_model_len}, but {spec.name} handles at most "
            f"{spec.max_positions} tokens"
        )


def _check_arithmetic(config: EngineConfig, spec: ModelSpec) -> None:
    if not spec.is_native and (config.batch_invariant or config.kv_cache_dtype == "fp8"):
        setting = "batch_invariant" if config.batch_invariant else "kv_cache_dtype fp8"
        raise ConfigError(f"{spec.name} runs through transformers, which rules out {setting}")
    if config.kv_cache_dtype == "fp8" and any(isinstance(x.mixer, MlaSpec) for x in spec.layers):
        raise ConfigError(
            f"{spec.name} caches latents, which cannot be kept in FP8; leave out --kv-cache-dtype"
        )
    stored = [storage.format for storage in spec.scheme.storages] if spec.scheme else []
    if config.activation_dtype == "fp8" and "fp8" not in (config.quantization, *stored):
        raise ConfigError(
            f"activation_dtype fp8 needs FP8 weights, which {spec.name} does not have; "
            "add --quantization fp8"
        )


def _choose_dtype(config: EngineConfig, device: str, spec: ModelSpec) -> str:
    """On a GPU, activations have the weights' type, and Gemma's overflow in float16."""
    if config.activation_dtype == "bfloat16":  # its products take bfloat16 on both sides
        return "bfloat16"
    if device != "cuda" or not isinstance(spec, GemmaSpec):
        return config.dtype
    if config.dtype == "float16":
        raise ConfigError(f"{spec.name} would overflow in float16; use --dtype bfloat16")
    return "bfloat16" if config.dtype == "auto" else config.dtype


def _check_ranks(spec: ModelSpec, num_ranks: int) -> None:
    if num_ranks > count_most_ranks(spec):
        cause = (
            f"has only {spec.num_heads} attention heads to share out"
            if spec.is_native
            else "runs through transformers, on one rank only; scale it with num_replicas"
        )
        raise ConfigError(f"tensor_parallel_size is {num_ranks}, but {spec.name} {cause}")


def _choose_proposers(
    config: EngineConfig, target: ModelSpec
) -> tuple[tuple[str, ...], Source | None]:
    """The proposers, and the head or the draft model that they need."""
    if config.proposers is not None and set(config.proposers) <= {"lookup"}:
        return config.proposers, None
    source = None
    if config.speculative_model:
        source = hub.pin(config.speculative_model, None, config.download_dir)
        head = read_head(source.name, hub.folder_of(source), target)
        at_hand: tuple[str, ...] = ("head" if head else "draft", "lookup")
    else:
        head = find_mtp(target)
        at_hand = ("head", "lookup") if head else ("lookup",)
    if missing := set(config.proposers or ()) - set(at_hand):
        raise ConfigError(
            f"the proposer {min(missing)} needs a speculative_model of that kind; "
            f"at hand are {' and '.join(at_hand)}"
        )
    drafter = replace(head, download_dir=target.download_dir) if head else source
    return config.proposers or at_hand, drafter


def _draft_quantization(config: EngineConfig, device: str, num_parameters: int) -> str | None:
    if config.speculative_quantization == "auto":
        return "int8" if device == "cpu" and num_parameters >= _LEAST_QUANTIZED else None
    return None if config.speculative_quantization == "none" else config.speculative_quantization


def _check_vocabularies(
    target: ModelSpec, ours: Tokenizer | None, draft: ModelSpec, theirs: Tokenizer | None
) -> None:
    """Token by token. Without both tokenizers, there are only the sizes to go by."""
    if ours and theirs:
        if not (difference := ours.first_difference(theirs)):
            return
        cause = "token {} is {!r} to the target but {!r} to the draft model".format(*difference)
    elif abs(target.num_embeddings - draft.num_embeddings) > _MOST_PADDING:
        cause = f"it has {draft.num_embeddings} tokens, and the target {target.num_embeddings}"
    else:
        return
    raise VocabularyError(
        f"{draft.name} cannot draft for {target.name}: {cause}. Choose a draft model with the "
        "target's tokenizer, or --proposers lookup"
    )


def _resolve_draft(config: EngineConfig, target: WorkerSettings, spec: ModelSpec) -> WorkerSettings:
    spec = replace(spec, vocab_size=min(spec.vocab_size, target.model.vocab_size))
    return replace(
        target,
        model=spec,
        dtype=_choose_dtype(config, target.device, spec),
        max_model_len=min(target.max_model_len, spec.max_positions),
        quantization=_draft_quantization(config, target.device, spec.num_parameters),
        kv_cache_dtype=target.kv_cache_dtype if spec.is_native else "auto",
        batch_invariant=False,  # the text does not depend on the drafts
    )
