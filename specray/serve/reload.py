"""Gives a running `specray serve` the changed settings of its config file."""

import logging
import queue
from collections.abc import Callable
from typing import Any

from specray.config import ServeConfig
from specray.errors import ConfigError, UnavailableError
from specray.serve.control import call_gateways
from specray.serve.tuning import REFUSED, write_user_config

logger = logging.getLogger(__name__)

_TIMEOUT_S = 10.0
_RESTORE_PERIOD_S = 3.0


class Reloader:
    def __init__(self, started_with: ServeConfig, read: Callable[[], ServeConfig]) -> None:
        self._started_with = started_with
        self._read = read
        self._in_force: dict[str, Any] | None = None

    def run(self, signals: queue.SimpleQueue[int]) -> None:
        """Reloads for each signal in the queue. Only an exception ends it."""
        while True:
            try:
                signals.get(timeout=_RESTORE_PERIOD_S)
            except queue.Empty:
                self._restore()
            else:
                self._reload()

    def _reload(self) -> None:
        try:
            user_config = write_user_config(self._started_with, self._read())
            for refusal in filter(None, call_gateways("retune", user_config, timeout_s=_TIMEOUT_S)):
                raise ConfigError(refusal)
        except ConfigError as error:
            logger.error(REFUSED, error.brief)
        except UnavailableError:
            logger.error("The Gateway did not answer; send the signal again.")
        except Exception as error:  # no file may stop the server; its text may hold the key
            logger.error(REFUSED, type(error).__name__)
        else:
            self._in_force = user_config
            logger.info("The settings have been read again.")

    def _restore(self) -> None:
        """A Gateway that Serve has restarted has the first settings."""
        try:
            if self._in_force is not None:
                call_gateways("retune", self._in_force, timeout_s=_TIMEOUT_S)
        except UnavailableError:
            logger.warning("The Gateway does not answer.")
