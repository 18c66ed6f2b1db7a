"""Reads the models' configs and tokenizers, and fills in the settings that depend on them.

Whatever can be refused without the weights is refused here, before any worker starts.
"""

from dataclasses import replace

from specray.api.tokenizer import Tokenizer
from specray.blueprint import Blueprint
from specray.config import EngineConfig
from specray.engine.planner import MAX_BRANCHES
from specray.engine.request import Speculation
from specray.errors import ConfigError, VocabularyError
from specray.models import hub
from specray.models.families import read_spec
from specray.models.spec import ModelSpec
from specray.worker.settings import WorkerSettings

_BATCH_LIMITS = {"cpu": (32, 256), "cuda": (256, 2048)}  # requests, tokens
_HOST_MEMORY_FRACTION = 0.5


def resolve(
    config: EngineConfig, has_gpu: bool, num_ranks: int = 1, num_replicas: int = 1
) -> tuple[Blueprint, Tokenizer]:
    if config.device == "cuda" and not has_gpu:
        raise ConfigError("device is cuda, but there is no GPU; use --device cpu")
    device = "cuda" if has_gpu and config.device != "cpu" else "cpu"
    spec, tokenizer = _read_model(config.model)
    if num_ranks > spec.num_heads:
        raise ConfigError(
            f"tensor_parallel_size is {num_ranks}, but {spec.name} has only "
            f"{spec.num_heads} attention heads to share out"
        )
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
    )
    draft = None
    if config.speculative_model and "draft" in config.enabled_proposers:
        draft = _resolve_draft(config.speculative_model, target, tokenizer)
    length = config.num_speculative_tokens
    speculation = Speculation(config.enabled_proposers, None if length == "auto" else length)
    least = config.kv_cache_tokens or config.max_model_len or min(max_model_len, 512)
    max_step_s = config.max_step_ms / 1000 if config.max_step_ms else None
    sizes = config.kv_cache_tokens, least, config.lookup_store_tokens
    return Blueprint(target, draft, speculation, *sizes, max_step_s), tokenizer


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
        max_num_seqs=max(target.max_num_seqs, MAX_BRANCHES),
    )
