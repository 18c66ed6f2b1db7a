"""The step loop: draft, schedule, run, commit."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from specray.engine.messages import Executor, Plan, Verdict
from specray.engine.planner import Load
from specray.engine.request import Job, Output, Request
from specray.engine.scheduler import Scheduler
from specray.engine.speculator import Speculator
from specray.errors import InvalidRequestError


class _InFlight(NamedTuple):
    plan: Plan
    load: Load
    submitted: float
    verdicts: Future[list[Verdict]]


@dataclass
class Totals:
    num_passes: int = 0
    verify_s: float = 0.0
    draft_s: float = 0.0
    # Of recent decoding steps: what their tokens would have taken plainly, and what they took.
    _plain_s: float = 0.0
    _taken_s: float = 0.0

    @property
    def speed_up(self) -> float:
        return self._plain_s / self._taken_s if self._taken_s else 1.0

    def note_decoding(self, plain_s: float, taken_s: float) -> None:
        self._plain_s = 0.99 * self._plain_s + plain_s
        self._taken_s = 0.99 * self._taken_s + taken_s


class Engine:
    """Belongs to one thread; only `check` may be called from others."""

    def __init__(
        self,
        scheduler: Scheduler,
        speculator: Speculator,
        target: Executor[Plan, list[Verdict]],
        max_model_len: int,
        plans_ahead: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self.max_model_len = max_model_len
        self.speculator = speculator
        self.totals = Totals()
        self._target = target
        self._plans_ahead = plans_ahead
        self._requests: dict[str, Request] = {}
        self._in_flight: deque[_InFlight] = deque()
        self._last_result = 0.0  # when it came

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._in_flight or self.scheduler.released)

    def check(self, job: Job) -> None:
        if (length := len(job.prompt_ids) + len(job.output_ids)) >= self.max_model_len:
            raise InvalidRequestError(
                f"the prompt has {length} tokens, but prompt and answer together may have "
                f"{self.max_model_len} (max_model_len); shorten the prompt"
            )

    def add(self, job: Job) -> None:
        self.check(job)
        self._requests[job.id] = Request(job, self.max_model_len)
        self.scheduler.add(self._requests[job.id])

    def abort(self, job_id: str) -> None:
        """Does nothing if the request has already ended."""
        if request := self._requests.pop(job_id, None):
            self.scheduler.remove(request)

    def step(self) -> list[Output]:
        if not self._in_flight:
            self._submit()
        if self._can_plan_ahead():
            self._submit()
        if not self._in_flight:
            return []
        plan, load, submitted, future = self._in_flight.popleft()
        verdicts, now = future.result(), self.speculator.clock()
        seconds, self._last_result = now - max(submitted, self._last_result), now
        outputs = self.scheduler.commit(plan, verdicts)
        ended = [self._requests.pop(output.id) for output in outputs if output.finish_reason]
        self.speculator.learn(ended, seconds)
        if plan.chunks:
            self._account(plan, load, seconds, sum(len(output.token_ids) for output in outputs))
        return outputs

    def _account(self, plan: Plan, load: Load, seconds: float, num_committed: int) -> None:
        totals, drafting_s = self.totals, self.speculator.drafting_s
        totals.num_passes += 1
        totals.verify_s += seconds
        totals.draft_s += drafting_s
        self.speculator.drafting_s = 0.0
        # A prompt's tokens need no logits, and a drafter may be reading beside the target.
        if all(chunk.num_tokens == 1 for chunk in plan.chunks):
            verify, size = self.speculator.planner.costs.verify, len(plan.chunks)
            num_drafted = sum(len(chunk.draft.token_ids) for chunk in plan.chunks if chunk.draft)
            verify.observe([size + num_drafted], load.context, seconds)
            plain_s = float(verify(size, load.context)) if num_drafted else seconds
            totals.note_decoding(plain_s * num_committed / size, seconds + drafting_s)

    def _submit(self) -> None:
        scheduler, speculator = self.scheduler, self.speculator
        decoding = scheduler.reserve()
        speculator.release(scheduler.released)
        running = scheduler.running
        context = sum(request.num_scheduled for request in running.values())
        load = Load(len(decoding) + scheduler.count_prefill_tokens(len(decoding)), context)
        planning_ahead = bool(self._in_flight)
        drafts = [] if planning_ahead else speculator.propose(decoding, load)
        most = scheduler.max_num_batched_tokens
        if decoding:  # with nobody waiting for a next token, a long step harms nobody
            most = speculator.planner.token_budget(most, context, speculator.drafting_s)
        plan = scheduler.schedule(decoding, drafts, most)
        if not plan.chunks and not plan.released:
            return
        submitted = speculator.clock()
        self._in_flight.append(_InFlight(plan, load, submitted, self._target.submit(plan)))

        if prompts := plan.chunks[len(decoding) :]:
            speculator.prefill([running[chunk.lease] for chunk in prompts], list(running.values()))
        elif not planning_ahead:
            verifying = {
                running[c.lease]: c.draft.token_ids if c.draft else [] for c in plan.chunks
            }
            speculator.draft_ahead(verifying, load)

    def _can_plan_ahead(self) -> bool:
        """A draft needs the last step's tokens; without one, the ranks have all they need."""
        if not self._plans_ahead or len(self._in_flight) != 1:
            return False
        if any(chunk.draft for chunk in self._in_flight[0].plan.chunks):
            return False
        running = self.scheduler.running.values()
        return not self.speculator.needs_turn([each for each in running if each.gap == 1])
