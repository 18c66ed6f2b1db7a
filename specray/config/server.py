"""The settings that the server and its command add to the engine's."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from specray.config.engine import EngineConfig
from specray.config.values import DraftLen, Name, Proposers, parse_json
from specray.validation import Strict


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
        return parse_json(value)

    @model_validator(mode="after")
    def _check_serving(self) -> Self:
        if self.draft_ahead and self.acceptance == "rejection":
            raise ValueError("draft_ahead needs the coupled acceptance rule")
        if self.max_replicas and self.max_replicas < self.num_replicas:
            raise ValueError(f"max_replicas must be at least num_replicas ({self.num_replicas})")
        if self.draft_labels and self.draft_gpu == "shared":
            raise ValueError("a drafter that shares a rank's GPU cannot follow draft_labels")
        return self

    def count_most_answers(self, max_num_seqs: int) -> int:
        """That may run or wait at once, on all replicas."""
        return (self.max_replicas or self.num_replicas) * (max_num_seqs + self.max_queued_requests)

    @property
    def model_names(self) -> tuple[str, ...]:
        """Metrics and logs have the first."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))


class CommandConfig(ServeConfig):
    """What `specray serve` adds. Under `serve deploy`, these are Serve's own settings."""

    host: Name = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=1, le=65535, description="The HTTP port.")
    grpc_port: int = Field(9000, ge=1, le=65535, description="The gRPC port.")
    ssl_certfile: Name | None = Field(None, description="A PEM file, for TLS on both protocols.")
    ssl_keyfile: Name | None = Field(None, description="Its key. Default: in the same file.")
    ray_address: str | None = Field(None, description="Join this Ray instead of starting one.")
