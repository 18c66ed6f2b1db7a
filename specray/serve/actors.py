"""The Ray actors around a rank and a drafter.

Ray places and supervises them; their steps come through a channel. The Router imports this module
too and needs no torch, hence the late imports.
"""

import contextlib
import functools
import logging
import os
import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import ray

from specray.assembly import warn_of_fallbacks
from specray.errors import SpecrayError
from specray.models.specs.model import Source
from specray.protocol.caches import MemoryReport
from specray.protocol.plans import DraftPlan, Plan
from specray.serve import logs
from specray.serve.channel import Endpoint, Listener
from specray.serve.gc_settings import keep_collections_out_of_steps
from specray.serve.watch import PingWatchdog
from specray.worker.settings import WorkerSettings

if TYPE_CHECKING:
    from specray.models.parallel import Group

logger = logging.getLogger(__name__)

Store = str | tuple[str, int]  # where ranks meet: a file, or a host and port


class Process(NamedTuple):
    node: str
    pid: int

    @classmethod
    def current(cls) -> "Process":
        return cls(ray.get_runtime_context().get_node_id(), os.getpid())


class ThreadShare(NamedTuple):
    """What decides how many threads a worker computes with."""

    reserved: int | None  # cores
    num_sharing: int  # without a reservation: how many workers use this node's cores at once


class _Worker:
    role: str

    def __init__(self, settings: WorkerSettings, log_format: str) -> None:
        logs.configure(self.role, log_format)
        self._settings = settings
        self._host: str = ray.util.get_node_ip_address()
        self._gpu_ids = ray.get_gpu_ids()

    def locate(self) -> Process:
        """The first call. Nothing slow precedes it, since only then can the process be watched."""
        return Process.current()

    def added_niceness(self) -> int:
        """Beyond that of the Ray node, which is its parent."""
        own = psutil.Process()
        return own.nice() - (own.parent() or own).nice()

    def download(self, sources: Sequence[Source]) -> None:
        from specray.models import hub

        for source in sources:
            hub.fetch_weights(source, quiet=True)

    def measure(self) -> MemoryReport:
        self._select_gpu()
        return self._runner.measure()

    def fallbacks(self) -> list[str]:
        """What failed its check at start-up. All ranks have the same list."""
        return self._runner.checks.fallbacks

    def _select_gpu(self) -> None:
        """Sets the calling thread's device. The node's other GPUs stay visible, for NCCL."""
        if self._settings.device == "cuda":
            import torch

            torch.cuda.set_device(gpu_index(self._gpu_ids, os.environ.get("CUDA_VISIBLE_DEVICES")))

    def _load(self, group: "Group", threads: ThreadShare) -> None:
        from specray.worker.loading import load_runner
        from specray.worker.resources import usable_cores

        cores = usable_cores()
        num_threads = min(cores, threads.reserved or max(1, cores // threads.num_sharing))
        self._runner = load_runner(self._settings, group, num_threads)

    def _listen(self, *serving: Any) -> Endpoint:
        """Takes the arguments of `Listener.serve`."""
        listener = Listener(self._host)
        keep_collections_out_of_steps()

        def serve() -> None:
            try:
                self._select_gpu()
                listener.serve(*serving)
            except BaseException:
                logger.exception("A step failed, so this worker stops.")
            os._exit(1)

        threading.Thread(target=serve, daemon=True).start()
        return listener.endpoint


class TargetWorker(_Worker):
    role = "target"

    def open_store(self, one_node: bool) -> Store:
        from specray.models.parallel import open_store

        if one_node:
            context = ray.get_runtime_context()
            return f"{context.get_temp_dir()}/{context.get_session_name()}/ranks-{uuid.uuid4().hex}"
        self._store = open_store(self._host)
        return self._host, self._store.port

    def load(self, rank: int, size: int, store: Store | None, threads: ThreadShare) -> None:
        from specray.models.parallel import Group, join_store

        self._select_gpu()
        group = Group()
        if store:
            backend = "nccl" if self._settings.device == "cuda" else "gloo"
            group = Group.connect(join_store(store), rank, size, self._host, backend)
        self._load(group, threads)

    def listen(self, num_blocks: dict[int, int]) -> Endpoint:
        from specray.worker.target import Target

        self._select_gpu()
        self._runner.allocate(num_blocks)
        self._target = Target(self._runner)
        return self._listen(self._target.execute, Plan, self._runner.model.group.rank == 0)

    def watch(self, router: Any, timeout_s: float) -> None:
        """Kills the Router once its pings stop.

        Serve would wait for a hung Router to drain, while its replacement waits for the devices.
        """

        def end_router() -> None:
            logger.error("The Router hangs, so this rank ends it.")
            ray.kill(router)

        self._watchdog = PingWatchdog(timeout_s, end_router)

    def ping(self) -> None:
        self._watchdog.reset()

    def prepare(self, grammar: str) -> str | None:
        """Compile a grammar beside the steps, and say what is wrong with it, if anything."""
        try:
            self._target.verifier.grammars.prepare(grammar)
        except SpecrayError as error:
            return error.brief
        return None


class DraftWorker(_Worker):
    role = "draft"

    def load(self, threads: ThreadShare) -> None:
        from specray.models.parallel import Group

        self._select_gpu()
        self._load(Group(), threads)

    def listen(self, num_blocks: dict[int, int]) -> Endpoint:
        from specray.worker.drafters.draft_model import DraftModel

        self._select_gpu()
        self._runner.allocate(num_blocks)
        self._model = model = DraftModel(self._runner)
        return self._listen(model.execute, DraftPlan, True, model.settle)

    def prepare(self, grammar: str) -> None:
        """Compile a grammar beside the steps. Rank 0 reports what is wrong with it."""
        with contextlib.suppress(SpecrayError):
            self._model.grammars.prepare(grammar)


@dataclass
class WorkerHandle:
    """A worker as its Router knows it."""

    role: str
    name: str  # for messages
    spawn: Callable[[], Any]
    actor: Any = field(init=False)
    process: Process | None = None
    state: str = "starting"
    fallbacks: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.actor = self.spawn()

    def replace(self) -> None:
        ray.kill(self.actor)
        self.actor, self.process = self.spawn(), None

    async def read_fallbacks(self, settings: WorkerSettings) -> None:
        """Once it listens."""
        self.fallbacks = await self.actor.fallbacks.remote()
        warn_of_fallbacks(settings, self.fallbacks)

    async def check_niceness(self) -> None:
        if (added := await self.actor.added_niceness.remote()) > 0:
            _warn_of_niceness(added)


def spawner(worker: type, options: dict[str, Any], settings: WorkerSettings) -> Callable[[], Any]:
    start: Any = ray.remote(worker).options(**options).remote
    return functools.partial(start, settings, logs.format_in_use)


@functools.cache  # once for all of a replica's workers
def _warn_of_niceness(added: int) -> None:
    logger.warning(
        "Ray raises the niceness of its workers by %d, so other programs on their nodes can starve "
        "them. Set RAY_worker_niceness=0 in the environment of `ray start` on every node.",
        added,
    )


def gpu_index(assigned: list[Any], visible: str | None) -> int:
    """CUDA's index for the GPU that Ray assigned, which Ray names as the node's mask does."""
    return visible.split(",").index(str(assigned[0])) if visible else int(assigned[0])
