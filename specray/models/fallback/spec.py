"""Reads a spec off one pass of the module, built at its real size but without weights."""

import json
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from specray.errors import ConfigError
from specray.models.fallback.architecture import OWN_CODE_ONLY, find_class, find_trunk, list_layers
from specray.models.fallback.attention import Mask, plug_in, run_trunk
from specray.models.fallback.check import PROMPT_LEN
from specray.models.fallback.context import Limit, read_limits, read_mask, read_max_positions
from specray.models.specs.fallback import AttentionCall, FallbackSpec, WeightShare
from specray.models.specs.model import LayerSpec, Source

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
# `PagedAttention` heeds the first three, and the others do not change what attention computes.
_OPTIONS = {"scaling", "softcap", "s_aux", "dropout", "is_causal", "position_ids", "use_cache"}
_OPTIONS |= {"output_attentions", "output_hidden_states", "output_router_logits", "return_dict"}
_PRODUCTS = (F.linear, torch.addmm, torch.bmm, torch.matmul, Tensor.matmul)


def read_fallback_spec(source: Source, raw: dict[str, Any]) -> FallbackSpec:
    cls, config = find_class(raw)
    _check_config(raw, cls, config)
    module = _build_without_weights(cls, config)
    trunk, lm_head = find_trunk(module), module.get_output_embeddings()
    if trunk is module or not isinstance(lm_head, nn.Linear):
        raise ConfigError("it is not a decoder followed by one LM head")
    stated = read_max_positions(config)
    limit = min([Limit(stated, ""), *read_limits(config)])
    recorder = _Recorder(limit.num_tokens)
    layers = recorder.run(module, trunk, lm_head.in_features)
    limit = min([limit, *recorder.limits])
    note = f"its context ends after {limit.num_tokens} tokens, where {limit.reason} starts"
    if limit.num_tokens < PROMPT_LEN:
        raise ConfigError(f"a context of {limit.num_tokens} tokens is too short to be checked")
    embedding = module.get_input_embeddings().weight
    tables = {embedding, lm_head.weight}
    num_others = sum(each.numel() for each in module.parameters() if each not in tables)
    share = WeightShare(num_others // len(recorder.calls))
    names = {each: name for name, each in module.named_modules()}
    return FallbackSpec(
        name=source.name,
        revision=source.revision,
        download_dir=source.download_dir,
        family="transformers",
        num_embeddings=lm_head.out_features,
        vocab_size=min(lm_head.out_features, len(embedding)),
        hidden_size=lm_head.in_features,
        num_heads=recorder.calls[0].num_heads,
        layers=tuple(LayerSpec(call, share) for call in recorder.calls),
        max_positions=limit.num_tokens,
        eps=0.0,  # the module has its own norms
        tied_embeddings=len(tables) == 1,
        model_type=raw["model_type"],
        config=json.dumps(raw),
        trunk=names[trunk],
        layer_names=tuple(names[layer] for layer in layers),
        notes=(note,) if limit.num_tokens < stated else (),
    )


def _check_config(raw: dict[str, Any], cls: Any, config: Any) -> None:
    of_text_model = getattr(config, "quantization_config", None)
    if quantization := raw.get("quantization_config") or of_text_model:
        method = quantization.get("quant_method", "an unknown method")
        raise ConfigError(f"it is quantized ({method}), which only native families can read")
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise ConfigError(
            f"it has layers of type {', '.join(sorted(others))}; recurrent, convolutional and "
            "sparse ones need a native family"
        )
    if not cls._can_set_attn_implementation():
        raise ConfigError("its attention does not go through transformers' attention interface")


def _build_without_weights(cls: Any, config: Any) -> Any:
    """All weights are views of one zero. On the meta device, routing to experts could not run."""
    with torch.device("meta"):
        module = cls._from_config(config, dtype=torch.float32, **OWN_CODE_ONLY)
    for each in module.modules():
        for name, meta in list(each.named_parameters(recurse=False)):
            zeros = torch.zeros((), dtype=meta.dtype).expand(meta.shape)
            setattr(each, name, nn.Parameter(zeros, requires_grad=False))
        for name, meta in list(each.named_buffers(recurse=False)):
            setattr(each, name, torch.zeros_like(meta, device="cpu"))
    module.tie_weights()
    return module.eval()


class _SkipProducts(TorchFunctionMode):
    """Gives zeros for a matrix product without computing it, and refuses a convolution."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.conv1d:
            raise ConfigError("it has a convolution along the sequence")
        if func in _PRODUCTS and not kwargs:
            result = func(*(x.to("meta") if isinstance(x, Tensor) else x for x in args))
            return torch.zeros(result.shape, dtype=result.dtype)
        return func(*args, **kwargs or {})


class _Recorder:
    """An attention that notes what it is asked for, and refuses what the paged one cannot do."""

    def __init__(self, max_positions: int) -> None:
        self.calls: list[AttentionCall] = []
        self.limits: list[Limit] = []
        self._max_positions = max_positions
        self._windows: dict[Mask, int] = {}

    def run(self, module: Any, trunk: Any, hidden_size: int) -> list[nn.Module]:
        """Returns the decoder layers, or none if a head could not read their inputs."""
        entered: list[nn.Module] = []

        def enter(layer: nn.Module, args: tuple[Any, ...]) -> None:
            if args and getattr(args[0], "shape", None) == (2, 1, hidden_size):
                entered.append(layer)

        for layer in list_layers(trunk):
            layer.register_forward_pre_hook(enter)
        plug_in(module, self._attend)
        try:
            with _SkipProducts():
                run_trunk(trunk, torch.tensor([1, 2]), torch.tensor([0, 1]))
        except ConfigError:
            raise
        except Exception as error:
            if "Mask" in str(error):
                raise ConfigError("it edits its attention masks, as for ALiBi") from None
            raise ConfigError(f"it cannot run on the paged attention: {error!r}") from None
        if not self.calls:
            raise ConfigError("no layer of it goes through transformers' attention interface")
        return entered if len(entered) == len(set(entered)) == len(self.calls) else []

    def _attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Any,
        sliding_window: int | None = None,
        **options: Any,
    ) -> Tensor:
        if unknown := {name for name, x in options.items() if x is not None} - _OPTIONS:
            raise ConfigError(f"its attention takes {', '.join(sorted(unknown))}")
        if not isinstance(mask, Mask):
            raise ConfigError("its attention has no causal mask, or one of its own, as for ALiBi")
        if any(x.shape[::2] != (2, 1) for x in (queries, keys, values)):
            raise ConfigError("its attention does not take one query and one key for each token")
        if mask not in self._windows:
            self._windows[mask], limit = read_mask(mask, self._max_positions)
            self.limits += [limit] if limit else []
        window = self._windows[mask]
        if sliding_window and sliding_window != window:
            self.limits.append(Limit(sliding_window, "a window that its mask does not have"))
        dim = max(keys.shape[3], values.shape[3])
        self.calls.append(AttentionCall(queries.shape[1], keys.shape[1], dim, window))
        return queries.new_zeros(2, 1, queries.shape[1], values.shape[3])
