"""The whole engine around a model with random weights, which runs in a process of its own.

That is how a replica runs, apart from Ray and the channel between the two.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import NamedTuple, Self, TypeVar

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from specray import assembly
from specray.models.parallel import Group
from specray.protocol.caches import MemoryReport
from specray.protocol.jobs import Job, Output, Sampling, Speculation
from specray.protocol.plans import Plan, Result
from specray.resolved import ResolvedConfig
from specray.synthetic.models import load_random_runner
from specray.worker.resources import usable_cores
from specray.worker.settings import WorkerSettings
from specray.worker.target import Target

T = TypeVar("T")

# A random head knows nothing of its target. At this temperature the noise that both share decides
# most tokens, so they agree about as often as a trained pair does.
TEMPERATURE = 4.0
PROMPT_LEN = 32


class Run(NamedTuple):
    tokens_per_s: float
    tokens_per_step: float  # of one request


class EngineRun:
    def __init__(self, settings: WorkerSettings) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._vocab_size = settings.model.vocab_size
        self._num_jobs = 0
        config = ResolvedConfig(settings, None, Speculation(), None, settings.max_model_len)
        report = self._ask(_Worker.load, settings).result()
        size = config.size_caches([report], [])
        self._ask(_Worker.allocate, size.num_blocks).result()
        costs = assembly.profile_ranks(config, self, [report])
        self._engine = assembly.build_engine(config, self, report, size, costs, overlaps=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def submit(self, plan: Plan) -> Future[Result]:
        return self._ask(_Worker.execute, plan)

    def generate(self, num_requests: int, num_tokens: int, speculation: Speculation) -> Run:
        for seed in range(self._num_jobs, self._num_jobs + num_requests):
            prompt = [seed % self._vocab_size] * PROMPT_LEN
            sampling = Sampling(TEMPERATURE, seed=seed)
            self._engine.add(Job(str(seed), prompt, num_tokens, sampling, speculation))
        self._num_jobs += num_requests
        start, outputs = time.perf_counter(), list[Output]()
        while self._engine.has_work:
            outputs += self._engine.step()
        total = sum(len(output.token_ids) for output in outputs)
        return Run(total / (time.perf_counter() - start), total / len(outputs))

    def measure_idle_share(self, work: Callable[[], object]) -> float:
        """The share of that time in which the device runs nothing. Tracing adds a little to it."""
        self._ask(_Worker.start_trace).result()
        work()
        return find_idle_share(self._ask(_Worker.stop_trace).result())

    def _ask(self, method: Callable[..., T], *arguments: object) -> Future[T]:
        return self._pool.submit(_call, method, *arguments)


def find_idle_share(spans: Iterable[tuple[float, float]]) -> float:
    """The share that none of these covers, from the first start to the last end."""
    (first, covered), *others = sorted(spans)
    idle = 0.0
    for start, end in others:
        idle += max(0, start - covered)
        covered = max(covered, end)
    return idle / (covered - first)


class _Worker:
    def load(self, settings: WorkerSettings) -> MemoryReport:
        self._runner = load_random_runner(settings, Group(), usable_cores())
        return self._runner.measure()

    def allocate(self, num_blocks: dict[int, int]) -> None:
        self._runner.allocate(num_blocks)
        self._target = Target(self._runner)

    def execute(self, plan: Plan) -> Result:
        return self._target.execute(plan)

    def start_trace(self) -> None:
        self._kind = self._runner.settings.device.upper()
        self._profile = profile(activities=[getattr(ProfilerActivity, self._kind)])
        self._profile.start()

    def stop_trace(self) -> list[tuple[float, float]]:
        self._profile.stop()
        kind = getattr(DeviceType, self._kind)
        ranges = (each.time_range for each in self._profile.events() if each.device_type == kind)
        return [(each.start, each.end) for each in ranges]


_WORKER = _Worker()  # used only in the pool's process


def _call(method: Callable[..., T], *arguments: object) -> T:
    return method(_WORKER, *arguments)
