"""Reads the models' configs and tokenizers, and fills in the settings that depend on them.

Whatever can be refused without the weights is refused here, before any worker starts.
"""

from dataclasses import replace

from specray.api.tokenizer import Tokenizer
from specray.config import EngineConfig
from specray.errors import ConfigError, VocabularyError
from specray.models import hub
from specray.models.config import read_spec
from specray.models.head_config import find_mtp, read_head
from specray.models.specs.heads import HeadSpec
from specray.models.specs.model import ModelSpec
from specray.protocol.jobs import Speculation
from specray.resolved import ResolvedConfig
from specray.worker.settings import WorkerSettings

_BATCH_LIMITS = {"cpu": (32, 256), "cuda": (256, 2048)}  # requests, tokens
_HOST_MEMORY_FRACTION = 0.5
_LEAST_QUANTIZED = 10**7  # parameters; fewer are read from the processor's cache, and gain nothing


def resolve(
    config: EngineConfig, has_gpu: bool, num_ranks: int = 1, num_replicas: int = 1
) -> tuple[ResolvedConfig, Tokenizer]:
    if config.device == "cuda" and not has_gpu:
        raise ConfigError("device is cuda, but there is no GPU; use --device cpu")
    device = "cuda" if has_gpu and config.device != "cpu" else "cpu"
    spec, tokenizer = _read_model(config.model)
    _check_ranks(spec, num_ranks)
    if spec.scheme and config.quantization != "none":
        raise ConfigError(f"{spec.name} is quantized already; leave out --quantization")
    if (config.max_model_len or 0) > spec.max_positions:
        raise ConfigError(
            f"max_model_len is {config.max_model_len}, but {spec.name} handles at most "
            f"{spec.max_positions} tokens"
        )
    max_model_len = config.max_model_len or spec.max_positions
    num_seqs, num_tokens = _BATCH_LIMITS[device]
    num_tokens = config.max_num_batched_tokens or max(num_tokens, config.max_num_seqs or 0)
    host_fraction = _HOST_MEMORY_FRACTION / num_replicas
    target = WorkerSettings(
        model=spec,
        device=device,
        dtype=config.dtype,
        block_size=config.block_size,
        max_model_len=min(max_model_len, config.kv_cache_tokens or max_model_len),
        max_num_seqs=config.max_num_seqs or min(num_seqs, num_tokens),
        max_num_batched_tokens=num_tokens,
        memory_fraction=config.gpu_memory_utilization if device == "cuda" else host_fraction,
        rejection=config.acceptance == "rejection",
        quantization=None if config.quantization == "none" else config.quantization,
    )
    proposers, head = _choose_proposers(config, spec)
    draft = None
    if head and "head" in proposers:
        _check_ranks(head.model, num_ranks)
        format = _draft_quantization(config, device, head.num_parameters)
        target = replace(target, head=head, head_quantization=format)
    elif config.speculative_model and "draft" in proposers:
        draft = _resolve_draft(config.speculative_model, target, tokenizer)
        format = _draft_quantization(config, device, draft.model.num_parameters)
        draft = replace(draft, quantization=format)
    length = config.num_speculative_tokens
    speculation = Speculation(proposers, None if length == "auto" else length)
    least = config.kv_cache_tokens or config.max_model_len or min(max_model_len, 512)
    max_step_s = config.max_step_ms / 1000 if config.max_step_ms else None
    sizes = config.kv_cache_tokens, least, config.lookup_store_tokens
    return ResolvedConfig(target, draft, speculation, *sizes, max_step_s), tokenizer


def _check_ranks(spec: ModelSpec, num_ranks: int) -> None:
    if num_ranks > spec.num_heads:
        raise ConfigError(
            f"tensor_parallel_size is {num_ranks}, but {spec.name} has only "
            f"{spec.num_heads} attention heads to share out"
        )


def _choose_proposers(
    config: EngineConfig, target: ModelSpec
) -> tuple[tuple[str, ...], HeadSpec | None]:
    if config.proposers is not None and set(config.proposers) <= {"lookup"}:
        return config.proposers, None
    if config.speculative_model:
        name = hub.absolute(config.speculative_model)
        head = read_head(name, hub.fetch_metadata(name), target)
        at_hand: tuple[str, ...] = ("head" if head else "draft", "lookup")
    else:
        head = find_mtp(target)
        at_hand = ("head", "lookup") if head else ("lookup",)
    if missing := set(config.proposers or ()) - set(at_hand):
        raise ConfigError(
            f"the proposer {min(missing)} needs a speculative_model of that kind; "
            f"at hand are {' and '.join(at_hand)}"
        )
    return config.proposers or at_hand, head


def _draft_quantization(config: EngineConfig, device: str, num_parameters: int) -> str | None:
    if config.speculative_quantization == "auto":
        return "int8" if device == "cpu" and num_parameters >= _LEAST_QUANTIZED else None
    return None if config.speculative_quantization == "none" else config.speculative_quantization


def _read_model(name: str) -> tuple[ModelSpec, Tokenizer]:
    name = hub.absolute(name)
    folder = hub.fetch_metadata(name)
    spec, tokenizer = read_spec(name, folder), Tokenizer(folder)
    vocab_size = min(spec.vocab_size, tokenizer.size)
    return replace(spec, vocab_size=vocab_size, eos_ids=tuple(tokenizer.eos_ids)), tokenizer


def _resolve_draft(name: str, target: WorkerSettings, tokenizer: Tokenizer) -> WorkerSettings:
    spec, draft_tokenizer = _read_model(name)
    if difference := tokenizer.first_difference(draft_tokenizer):
        token_id, ours, theirs = difference
        raise VocabularyError(
            f"{spec.name} cannot draft for {target.model.name}: token {token_id} is {ours!r} to "
            f"the target but {theirs!r} to the draft model. Choose a draft model with the "
            "target's tokenizer, or --proposers lookup"
        )
    return replace(
        target,
        model=replace(spec, vocab_size=min(spec.vocab_size, target.model.vocab_size)),
        max_model_len=min(target.max_model_len, spec.max_positions),
    )
