"""The step loop: draft, schedule, run, commit."""

from collections import deque
from concurrent.futures import Future

from specray.engine.messages import Executor, Plan, Verdict
from specray.engine.request import Job, Output, Request
from specray.engine.scheduler import Scheduler
from specray.engine.speculator import Speculator
from specray.errors import InvalidRequestError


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
        self._speculator = speculator
        self._target = target
        self._plans_ahead = plans_ahead
        self._requests: dict[str, Request] = {}
        self._in_flight: deque[tuple[Plan, Future[list[Verdict]]]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._in_flight or self.scheduler.released)

    def check(self, job: Job) -> None:
        if len(job.prompt_ids) >= self.max_model_len:
            raise InvalidRequestError(
                f"the prompt has {len(job.prompt_ids)} tokens, but prompt and answer together may "
                f"have {self.max_model_len} (max_model_len); shorten the prompt"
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
        plan, verdicts = self._in_flight.popleft()
        outputs = self.scheduler.commit(plan, verdicts.result())
        for output in outputs:
            if output.finish_reason:
                del self._requests[output.id]
        return outputs

    def _submit(self) -> None:
        decoding = self.scheduler.reserve()
        self._speculator.release(self.scheduler.released)
        drafts = [] if self._in_flight else self._speculator.propose(decoding)
        plan = self.scheduler.schedule(decoding, drafts)
        if plan.chunks or plan.released:
            self._in_flight.append((plan, self._target.submit(plan)))
        if prompts := plan.chunks[len(decoding) :]:
            self._speculator.prefill([self.scheduler.running[chunk.lease] for chunk in prompts])

    def _can_plan_ahead(self) -> bool:
        """A draft needs the last step's tokens; without one, the ranks have all they need."""
        if not self._plans_ahead or len(self._in_flight) != 1:
            return False
        plan, _ = self._in_flight[0]
        return not any(chunk.draft for chunk in plan.chunks) and not any(
            request.gap == 1 and self._speculator.may_draft(request)
            for request in self.scheduler.running.values()
        )
