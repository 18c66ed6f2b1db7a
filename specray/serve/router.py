"""The Router deployment. A replica is one engine, with its ranks and its drafters."""

import asyncio
import logging
import os
import sys

from ray import serve
from ray.exceptions import RayTaskError

from specray.errors import ConfigError
from specray.resolved import ResolvedConfig
from specray.serve import logs
from specray.serve.engine_service import EngineService
from specray.serve.gc_settings import keep_collections_out_of_steps
from specray.serve.placement import Placement
from specray.serve.ray_compat import free_failed_batches
from specray.serve.watch import CHECKS_PER_TIMEOUT
from specray.serve.worker_group import WorkerGroup

logger = logging.getLogger(__name__)


class Router(EngineService):
    async def __init__(  # type: ignore[misc]
        self, resolved: ResolvedConfig, placement: Placement, hang_timeout_s: float, log_format: str
    ) -> None:
        logs.configure("router", log_format)
        # By default a busy event loop could keep the engine from the GIL for 5 ms at a time.
        sys.setswitchinterval(0.0002)
        free_failed_batches()
        self._stopping = False
        self._group = WorkerGroup(resolved, placement, hang_timeout_s)
        try:
            engine = await self._group.start()
        except RayTaskError as error:
            if isinstance(error.cause, ConfigError):
                raise error.cause from None
            raise
        keep_collections_out_of_steps()
        replica = serve.get_replica_context().replica_id.unique_id
        heartbeat_s = hang_timeout_s / CHECKS_PER_TIMEOUT
        super().__init__(replica, resolved, engine, self._group, heartbeat_s, self._fail)
        logger.info("Replica %s is ready.", replica)
        self._watcher = asyncio.create_task(self._watch())

    async def __del__(self) -> None:
        self._stopping = True
        self._group.stop()

    async def _watch(self) -> None:
        self._die(await self._group.until_lost())

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, ConnectionError):
            self._die("a rank is gone")
        else:
            self._die("its engine failed", error)

    def _die(self, cause: str, error: BaseException | None = None) -> None:
        """Exits, so that Serve replaces the replica at once. An unhealthy one would drain first."""
        if not self._stopping:
            logger.error("This replica stops: %s.", cause, exc_info=error)
            os._exit(1)
