"""The step loop: propose, schedule, run, commit."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from specray.engine.load import AttentionSpan, estimate_load
from specray.engine.request import Request
from specray.engine.scheduler import Scheduler
from specray.engine.speculator import Outcome, Speculator, Step
from specray.errors import ContextOverflowError
from specray.protocol.executor import Executor
from specray.protocol.jobs import Job, Output
from specray.protocol.plans import Plan, Result


class _InFlight(NamedTuple):
    step: Step
    submitted_at: float
    result: Future[Result]


class Engine:
    """Belongs to one thread; only `check` may be called from others."""

    def __init__(
        self,
        scheduler: Scheduler,
        speculator: Speculator,
        target: Executor[Plan, Result],
        span: AttentionSpan,
        has_head: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.scheduler = scheduler
        self.speculator = speculator
        self.span = span
        self.max_model_len = scheduler.limits.max_model_len
        self.on_admission: Callable[[Job], None] = lambda job: None
        self._target = target
        self._has_head = has_head
        self._clock = clock
        self._requests: dict[str, Request] = {}  # by job id
        self._in_flight: deque[_InFlight] = deque()  # two at most
        self._last_result_at = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._in_flight or self.scheduler.released)

    @property
    def num_waiting(self) -> int:
        return len(self._requests) - len(self.scheduler.running)

    def check(self, job: Job) -> None:
        if (length := len(job.prompt_ids) + len(job.output_ids)) >= self.max_model_len:
            raise ContextOverflowError.of(length, self.max_model_len)

    def add(self, job: Job) -> None:
        self.check(job)
        if job.max_step_s:
            self.speculator.limit_steps(job.max_step_s)
        self._requests[job.id] = Request(job, self.max_model_len)
        self.scheduler.add(self._requests[job.id])

    def abort(self, job_id: str) -> None:
        """Does nothing if the request has already ended."""
        if request := self._requests.pop(job_id, None):
            self.scheduler.remove(request)

    def step(self) -> list[Output]:
        """Commit the result of one plan."""
        if not self._in_flight:
            self._submit()
        if self._in_flight and self.speculator.can_overlap():
            self._submit()
        if not self._in_flight:
            return []
        step, submitted_at, future = self._in_flight.popleft()
        result, now = future.result(), self._clock()
        seconds, self._last_result_at = now - max(submitted_at, self._last_result_at), now
        appended = self.scheduler.append(result.verdicts)
        if not self._in_flight:
            self.speculator.order_from_model()
        outputs = self.scheduler.commit(step.plan.chunks, appended)
        ended = [self._requests.pop(output.id) for output in outputs if output.finish_reason]
        self.speculator.finish(
            Outcome(step, result, seconds, ended), is_target_idle=not self._in_flight
        )
        return outputs

    def _submit(self) -> None:
        scheduler, speculator = self.scheduler, self.speculator
        decoding = scheduler.reserve(may_preempt=not self._in_flight)
        if decoding is None:
            return
        load = estimate_load(scheduler, self.span)
        proposals = speculator.propose(decoding, load)
        most_tokens = scheduler.limits.max_num_batched_tokens
        if decoding:  # with nobody waiting for a next token, a long step harms nobody
            most_tokens = speculator.token_budget(most_tokens, load)
        chunks = scheduler.schedule(decoding, proposals, most_tokens)
        prompts = [(scheduler.running[c.seq_id], c.samples) for c in chunks[len(decoding) :]]
        sampling = decoding + [request for request, samples in prompts if samples]
        next_load = estimate_load(scheduler, self.span) if self._has_head else None
        orders = speculator.order_from_head(sampling, next_load) if next_load else ()
        plan = scheduler.make_plan(chunks, orders)
        if not any(plan):
            return
        for admission in plan.admitted:
            if request := scheduler.running.get(admission.seq_id):
                self.on_admission(request.job)
        step = Step(plan, load, sampling, [request for request, _ in prompts])
        self._in_flight.append(_InFlight(step, self._clock(), self._target.submit(plan)))
        speculator.prepare(step, next_load or estimate_load(scheduler, self.span))
