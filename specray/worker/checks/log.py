"""Makes all ranks draw the same conclusion from their checks, and keeps the results."""

import json
from collections.abc import Sequence

from specray.errors import ConfigError
from specray.models.parallel import Group
from specray.protocol.checks import Check


class CheckLog:
    def __init__(self, group: Group, may_fall_back: bool) -> None:
        self.results: list[Check] = []
        self.fallbacks: list[str] = []  # a line for each failure
        self._group = group
        self._may_fall_back = may_fall_back

    def record(self, checks: Sequence[Check], substitute: str) -> list[Check]:
        """Returns those that failed on any rank, which the caller must replace by `substitute`.

        All ranks must call this together. They may have made different checks.
        """
        merged: dict[tuple[str, str], Check] = {}
        for text in self._group.exchange(json.dumps(checks)):
            for check in (Check(*fields) for fields in json.loads(text)):
                known = merged.get(check[:2], check)
                merged[check[:2]] = max(known, check, key=_severity)
        self.results += merged.values()
        failures = [check for check in merged.values() if check.problem]
        for check in failures:
            cause = f"the {check.kind} {check.name} {check.problem}"
            if not self._may_fall_back:
                raise ConfigError(f"{cause}, and batch_invariant allows no fallback")
            self.fallbacks.append(f"{cause}; using {substitute}")
        return failures


def describe_failure(error: BaseException) -> str:
    """As a `Check.problem`. Triton's errors quote a kernel's source, and end with the cause."""
    lines = str(error).strip().splitlines() or [""]
    cause = lines[-1] if type(error).__module__.startswith("triton") else lines[0]
    return f"raised {type(error).__name__}: {cause.strip()[:200]}"


def _severity(check: Check) -> tuple[bool, float]:
    return bool(check.problem), check.error or 0.0
