"""The settings. Flags, the YAML file, a Serve config's `args` and `LLM(...)` all end up here."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, SecretStr, field_validator, model_validator

from specray.errors import ConfigError
from specray.validation import Strict

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_DRAFT_LEN = 32


def _parse_draft_len(value: object) -> object:
    if value == "auto":
        return value
    if not str(value).isdecimal() or int(str(value)) > MAX_DRAFT_LEN:
        raise ValueError(f"must be 'auto' or 0 to {MAX_DRAFT_LEN}, not {str(value)[:32]!r}")
    return int(str(value))


def _split_proposers(value: object) -> object:
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",")]
    return () if value in (["none"], ("none",)) else value


Name = Annotated[str, Field(min_length=1)]
DraftLen = Annotated[int | Literal["auto"], BeforeValidator(_parse_draft_len)]
Proposers = Annotated[
    tuple[Literal["draft", "head", "lookup"], ...], BeforeValidator(_split_proposers)
]


class EngineConfig(Strict):
    model: str = Field(DEFAULT_MODEL, min_length=1, description="A hub name or a folder.")
    speculative_model: str | None = Field(
        None, min_length=1, description="A draft model or a head: a hub name or a folder."
    )
    revision: str | None = Field(
        None, min_length=1, description="The target's branch, tag or commit on the hub."
    )
    tokenizer: str | None = Field(
        None, min_length=1, description="A hub name or a folder, to use its tokenizer and template."
    )
    chat_template: str | None = Field(
        None, min_length=1, description="A Jinja file, or its text. Default: the model's own."
    )
    tool_call_parser: str | None = Field(
        None, min_length=1, description="The format of tool calls. Default: the template's."
    )
    reasoning_parser: str | None = Field(
        None, min_length=1, description="The format of reasoning, or none. Default: the template's."
    )
    download_dir: str | None = Field(
        None, min_length=1, description="Where downloads are kept. Default: the hub's own cache."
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
    max_model_len: int | None = Field(
        None, ge=2, description="Tokens of prompt and answer. Default: the model's, if they fit."
    )
    max_num_seqs: int | None = Field(
        None, ge=1, description="Requests in a batch. Default: 32 on CPUs, 256 on GPUs."
    )
    max_num_batched_tokens: int | None = Field(
        None, ge=1, description="Tokens in a step. Default: 256 on CPUs, 2048 on GPUs."
    )
    kv_cache_tokens: int | None = Field(
        None, ge=2, description="The KV cache's size. Default: from free memory."
    )
    block_size: int = Field(16, ge=1, le=256, description="Tokens in a block of the KV cache.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="Of the weights: auto (as stored), bfloat16, float16 or float32."
    )
    activation_dtype: Literal["float32", "bfloat16", "fp8"] = Field(
        "float32",
        description="Round what is multiplied: to bfloat16 on a CPU, or to fp8 on a GPU.",
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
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
        "model", "speculative_model", "tokenizer", "chat_template", "download_dir", mode="before"
    )
    @classmethod
    def _path_to_text(cls, value: object) -> object:
        return str(value) if isinstance(value, Path) else value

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


class Profile(Strict):
    """What is left at None is the server's setting."""

    num_speculative_tokens: DraftLen | None = None
    proposers: Proposers | None = None


class ServeConfig(EngineConfig):
    profiles: dict[Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")], Profile] = Field(
        default_factory=dict,
        description="Named speculation settings, as JSON; served as MODEL:NAME.",
    )
    draft_ahead: bool | None = Field(
        None,
        description="Draft while the target verifies. Default: if a drafter has its own device.",
    )
    served_model_name: Name | Annotated[tuple[Name, ...], Field(min_length=1)] | None = Field(
        None, description="What requests call the model: one name, or several. Default: MODEL."
    )
    allowed_origins: tuple[Name, ...] = Field(
        (), description="The origins whose pages may call the API, as a JSON list."
    )
    log_requests: bool = Field(True, description="Log a line for each request.")
    log_format: Literal["text", "json"] = Field("text", description="text or json.")
    otlp_traces_endpoint: Name | None = Field(
        None, description="The OpenTelemetry collector that gets a span for each request."
    )
    api_key: SecretStr | None = Field(
        None, description="What clients must send as a bearer token. Default: $SPECRAY_API_KEY."
    )
    max_queued_requests: int = Field(
        1024, ge=0, description="Answers that may wait for each replica, before 429."
    )
    tensor_parallel_size: int = Field(1, ge=1, description="Ranks that share the target.")
    num_draft_workers: int = Field(1, ge=1, description="Drafters for each replica.")
    num_replicas: int = Field(1, ge=1, description="Engines, each with its ranks and drafters.")
    max_replicas: int | None = Field(
        None, ge=1, description="Scale with the load, from num_replicas up to this many."
    )
    target_labels: dict[str, str] = Field(
        default_factory=dict, description="Ray's label selector for the ranks' nodes, as JSON."
    )
    draft_labels: dict[str, str] = Field(
        default_factory=dict, description="Ray's label selector for the drafters' nodes, as JSON."
    )
    wait_for_nodes: bool = Field(
        False, description="Wait for nodes that the cluster lacks, instead of refusing to start."
    )
    hang_timeout_s: float = Field(
        20, ge=1, description="A process that is silent for this long is replaced."
    )
    max_retries: int = Field(2, ge=0, description="Times that a request may lose its replica.")
    recovery_timeout_s: float = Field(
        300, ge=0, description="How long a request waits while no replica is ready."
    )
    drain_timeout_s: float = Field(
        300, ge=0, description="How long running requests may hold up a stop or an update."
    )
    draft_gpu: Literal["auto", "own", "shared"] = Field(
        "auto", description="own, shared (with a rank), or auto: own if there are enough GPUs."
    )
    cpus_per_worker: int | None = Field(
        None, ge=1, description="Cores reserved for each rank and drafter. Default: share them all."
    )

    @field_validator("api_key", mode="before")
    @classmethod
    def _check_key(cls, key: object) -> object:
        """Pydantic's own message would quote the key."""
        if key is not None and not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key.strip())):
            raise ValueError("must be a string of printable ASCII, without spaces")
        return key

    @field_validator("profiles", "target_labels", "draft_labels", "allowed_origins", mode="before")
    @classmethod
    def _from_flag(cls, value: object) -> object:
        return json.loads(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_serving(self) -> Self:
        if self.draft_ahead and self.acceptance == "rejection":
            raise ValueError("draft_ahead needs the coupled acceptance rule")
        if self.max_replicas and self.max_replicas < self.num_replicas:
            raise ValueError(f"max_replicas must be at least num_replicas ({self.num_replicas})")
        if self.draft_labels and self.draft_gpu == "shared":
            raise ValueError("a drafter that shares a rank's GPU cannot follow draft_labels")
        return self

    @property
    def model_names(self) -> tuple[str, ...]:
        """Metrics and logs have the first."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))


class CommandConfig(ServeConfig):
    """What `specray serve` adds. Under `serve deploy`, these are Serve's own settings."""

    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(8000, ge=1, le=65535, description="The HTTP port.")
    grpc_port: int = Field(9000, ge=1, le=65535, description="The gRPC port.")
    ssl_certfile: Name | None = Field(None, description="A PEM file, for TLS on both protocols.")
    ssl_keyfile: Name | None = Field(None, description="Its key. Default: in the same file.")
    ray_address: str | None = Field(None, description="Join this Ray instead of starting one.")


def read_config_file(path: Path) -> dict[str, Any]:
    """Keys may be spelt like flags, with dashes."""
    try:
        content = path.read_bytes()  # PyYAML finds the encoding by the byte order mark
        root, values = yaml.compose(content, yaml.SafeLoader), yaml.safe_load(content)
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold the key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: {error.problem}") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if root is None or values is None:
        return {}
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold settings as `key: value` lines")
    seen = set()
    for key, _ in root.value:
        if (name := key.value.replace("-", "_")) in seen:
            raise ConfigError(f"{path}, line {key.start_mark.line + 1}: {name} is set twice")
        seen.add(name)
    return {str(key).replace("-", "_"): value for key, value in values.items()}
