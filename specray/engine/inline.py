from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

PlanT = TypeVar("PlanT")
ResultT = TypeVar("ResultT")


class Inline(Generic[PlanT, ResultT]):
    """An executor for a worker in this process. It runs each plan at once."""

    def __init__(self, execute: Callable[[PlanT], ResultT]) -> None:
        self._execute = execute

    def submit(self, plan: PlanT) -> Future[ResultT]:
        future: Future[ResultT] = Future()
        try:
            future.set_result(self._execute(plan))
        except Exception as error:
            future.set_exception(error)
        return future
