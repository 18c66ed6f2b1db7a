"""The settings of one engine, which `LLM(...)` takes as well as the server."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from specray.config.values import Count, DraftLen, Name, Proposers, parse_json, spellings
from specray.validation import Strict

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class EngineConfig(Strict):
    model: Name = Field(DEFAULT_MODEL, description="A hub name or a folder.")
    speculative_model: Name | None = Field(
        None, description="A draft model or a head: a hub name or a folder."
    )
    revision: Name | None = Field(
        None, description="The target's branch, tag or commit on the hub."
    )
    tokenizer: Name | None = Field(
        None, description="A hub name or a folder, to use its tokenizer and template."
    )
    chat_template: Name | None = Field(
        None, description="A Jinja file, or its text. Default: the model's own."
    )
    tool_call_parser: Name | None = Field(
        None, description="The format of tool calls. Default: the template's."
    )
    reasoning_parser: Name | None = Field(
        None, description="The format of reasoning, or none. Default: the template's."
    )
    download_dir: Name | None = Field(
        None, description="Where downloads are kept. Default: the hub's own cache."
    )
    generation_config: Name = Field(
        "auto", description="Sampling defaults: auto (the model's), vllm (neutral), or a folder."
    )
    override_generation_config: dict[str, Any] = Field(
        default_factory=dict, description="Sampling defaults that override those, as JSON."
    )
    default_chat_template_kwargs: dict[str, Any] = Field(
        default_factory=dict, description="Defaults for a request's chat_template_kwargs, as JSON."
    )
    seed: int | None = Field(
        None, ge=0, description="Fixes the sequence of seeds that requests without one get."
    )
    num_speculative_tokens: DraftLen = Field("auto", description="Tokens per draft, or auto.")
    proposers: Proposers | None = Field(
        None, description="A comma list of draft, head and lookup, or none. Default: all at hand."
    )
    acceptance: Literal["coupled", "rejection"] = Field(
        "coupled", description="coupled (one seed, one text) or rejection."
    )
    max_step_ms: float | None = Field(
        None, gt=0, description="Drafts and prompts are cut so that a step takes no longer."
    )
    lookup_store_tokens: int = Field(
        65536, ge=0, description="Tokens of recent answers that lookup searches; 0 for none."
    )
    max_model_len: Count = Field(
        None, ge=2, description="Tokens of prompt and answer. Default: the model's, if they fit."
    )
    max_num_seqs: int | None = Field(
        None, ge=1, description="Requests in a batch. Default: 32 on CPUs, 256 on GPUs."
    )
    max_num_batched_tokens: Count = Field(
        None, ge=1, description="Tokens in a step. Default: 256 on CPUs, 2048 on GPUs."
    )
    kv_cache_tokens: Count = Field(
        None, ge=2, description="The KV cache's size. Default: from free memory."
    )
    block_size: int = Field(16, ge=1, le=256, description="Tokens in a block of the KV cache.")
    enable_prefix_caching: bool = Field(
        True, description="Reuse the target's KV of prompts that start alike. Default: on."
    )
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        spellings(half="float16", float="float32"),
    ] = Field("auto", description="Of the weights: auto (as stored), bfloat16, float16 or float32.")
    activation_dtype: Literal["float32", "bfloat16", "fp8"] = Field(
        "float32",
        description="Round what is multiplied: to bfloat16 on a CPU, or to fp8 on a GPU.",
    )
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], spellings(fp8_e4m3="fp8")] = Field(
        "auto", description="auto (the activations' type), or on a GPU fp8, which holds more."
    )
    quantization: Literal["none", "int8", "int4", "fp8"] = Field(
        "none", description="Quantize the target's weights at load: none, int8, int4 or fp8."
    )
    speculative_quantization: Literal["auto", "none", "int8", "int4", "fp8"] = Field(
        "auto", description="The same for the draft model or head; auto is int8 on a CPU."
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto, cpu or cuda.")
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="The share of each GPU's memory to use."
    )
    batch_invariant: bool = Field(
        False, description="One seed gives one text in any batch, on a GPU too."
    )
    enforce_eager: bool = Field(False, description="Run every step without CUDA graphs.")

    @model_validator(mode="before")
    @classmethod
    def _default_pair(cls, values: Any) -> Any:
        if isinstance(values, dict) and "model" not in values:
            return {"speculative_model": DEFAULT_DRAFT_MODEL, **values}
        return values

    @field_validator(
        "model",
        "speculative_model",
        "tokenizer",
        "chat_template",
        "download_dir",
        "generation_config",
        mode="before",
    )
    @classmethod
    def _path_to_text(cls, value: object) -> object:
        return str(value) if isinstance(value, Path) else value

    @field_validator("override_generation_config", "default_chat_template_kwargs", mode="before")
    @classmethod
    def _from_json(cls, value: object) -> object:
        return parse_json(value)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if "draft" in (self.proposers or ()) and not self.speculative_model:
            raise ValueError("the proposer draft needs a speculative_model")
        if self.activation_dtype == "bfloat16" and self.dtype not in ("auto", "bfloat16"):
            raise ValueError(f"activation_dtype bfloat16 needs dtype bfloat16, not {self.dtype}")
        if self.batch_invariant and self.acceptance == "rejection":
            raise ValueError("batch_invariant needs the coupled acceptance rule")
        for small, large in [
            ("max_num_seqs", "max_num_batched_tokens"),
            ("max_model_len", "kv_cache_tokens"),
        ]:
            low, high = getattr(self, small), getattr(self, large)
            if low and high and low > high:
                raise ValueError(f"{small} ({low}) must not exceed {large} ({high})")
        return self
