"""The settings that can change while a server runs."""

from typing import Any, NamedTuple, Self

from specray.config import Profile, ServeConfig
from specray.errors import ConfigError
from specray.protocol.jobs import Speculation
from specray.resolved import ResolvedConfig
from specray.validation import parse

LIVE_SETTINGS = "num_speculative_tokens", "proposers", "max_step_ms", "profiles"
REFUSED = "The new settings are refused, and the old ones stay: %s"


class Tuning(NamedTuple):
    speculation: Speculation  # for requests that do not say
    max_step_ms: float | None
    profiles: dict[str, Profile]

    @classmethod
    def of(cls, config: ServeConfig, resolved: ResolvedConfig) -> Self:
        """Raises if `config` needs a proposer that the running engines have not loaded."""
        loaded = (*(name for name in resolved.speculation.proposers if name != "lookup"), "lookup")
        if config.proposers is None and config.speculative_model and len(loaded) == 1:
            raise ConfigError(f"{config.speculative_model} is not loaded, which needs a restart")
        proposers = loaded if config.proposers is None else config.proposers
        if missing := set(proposers) - set(loaded):
            raise ConfigError(f"the proposer {min(missing)} is not loaded, which needs a restart")
        for name, profile in config.profiles.items():
            if unmet := set(profile.proposers or ()) - set(proposers):
                raise ConfigError(f"the profile {name} needs {min(unmet)} among the proposers")
        length = config.num_speculative_tokens
        speculation = Speculation(proposers, None if length == "auto" else length)
        return cls(speculation, config.max_step_ms, config.profiles)

    def describe(self) -> dict[str, Any]:
        """In the words of a config."""
        proposers, length, _ = self.speculation
        return {
            "num_speculative_tokens": "auto" if length is None else length,
            "proposers": list(proposers),
            "max_step_ms": self.max_step_ms,
            "profiles": {
                name: profile.model_dump(mode="json", exclude_none=True)
                for name, profile in self.profiles.items()
            },
        }


def apply_user_config(config: ServeConfig, user_config: object) -> ServeConfig:
    """Serve's `user_config` overrides the settings with which the server was started."""
    if not isinstance(user_config, dict):
        raise ConfigError("user_config must hold settings as `key: value` lines")
    changes = {str(key).replace("-", "_"): value for key, value in user_config.items()}
    _check_live([name for name in changes if name in ServeConfig.model_fields])
    kept = {name: getattr(config, name) for name in ("model", "speculative_model", *LIVE_SETTINGS)}
    return parse(ServeConfig, kept | changes, ConfigError)


def write_user_config(running: ServeConfig, changed: ServeConfig) -> dict[str, Any]:
    """Raises if the two differ in a setting that cannot change."""
    _check_live([name for name, value in running if getattr(changed, name) != value])
    return changed.model_dump(mode="json", include=set(LIVE_SETTINGS))


def _check_live(names: list[str]) -> None:
    if fixed := [name for name in names if name not in LIVE_SETTINGS]:
        raise ConfigError(
            f"a change of {', '.join(fixed)} needs a restart; only {', '.join(LIVE_SETTINGS)} "
            "can change while the server runs"
        )
