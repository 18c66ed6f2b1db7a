"""How a plan reaches a worker."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, Protocol, TypeVar

PlanT = TypeVar("PlanT", contravariant=True)
ResultT = TypeVar("ResultT")


class Executor(Protocol[PlanT, ResultT]):
    """A worker in this process or in others. It runs plans in the order submitted."""

    def submit(self, plan: PlanT) -> Future[ResultT]: ...


class InlineExecutor(Generic[PlanT, ResultT]):
    """For a worker in this process. It runs each plan at once."""

    def __init__(self, execute: Callable[[PlanT], ResultT]) -> None:
        self._execute = execute

    def submit(self, plan: PlanT) -> Future[ResultT]:
        future: Future[ResultT] = Future()
        try:
            future.set_result(self._execute(plan))
        except Exception as error:
            future.set_exception(error)
        return future
