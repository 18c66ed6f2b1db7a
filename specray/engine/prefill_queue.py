"""The requests whose prompts are not computed yet, and whose turn it is.

The oldest goes first, but a *short* one may pass it: one with at most half as many tokens left.
The scheduler keeps half of each step for the oldest, so it cannot starve.

The choices of one prompt are one entry. The first of them computes the prompt, and the others are
forked from it.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from specray.engine.request import Request


@dataclass(eq=False)
class Prefill:
    request: Request  # waiting, or running with part of its prompt computed
    num_uncached: int  # tokens to compute, as estimated on arrival
    siblings: list[Request] = field(default_factory=list)  # its other choices, all waiting
    num_passed: int = 0  # by short ones, while it waited for memory

    @property
    def is_running(self) -> bool:
        return self.request.seq_id >= 0

    @property
    def num_left(self) -> int:
        return self.request.num_uncomputed if self.is_running else self.num_uncached


class PrefillQueue:
    def __init__(self) -> None:
        self.running: list[Prefill] = []  # those that have been admitted
        self._prefills: OrderedDict[Prefill, None] = OrderedDict()  # the oldest first
        self._by_request: dict[Request, Prefill] = {}

    def __bool__(self) -> bool:
        return bool(self._prefills)

    def __iter__(self) -> Iterator[Prefill]:
        return iter(self._prefills)

    def join(self, request: Request) -> bool:
        """Add the request to the newest entry, if it is another choice of the same prompt."""
        newest = next(reversed(self._prefills), None)
        if (
            not newest
            or not request.job.sampling.choice
            or not _same_prompt(newest.request, request)
        ):
            return False
        newest.siblings.append(request)
        self._by_request[request] = newest
        return True

    def add(self, request: Request, num_uncached: int, as_oldest: bool = False) -> None:
        self._by_request[request] = prefill = Prefill(request, num_uncached)
        self._prefills[prefill] = None
        self._prefills.move_to_end(prefill, last=not as_oldest)

    def remove(self, request: Request) -> None:
        """If it has siblings, the next one takes its place. Does nothing if it is not here."""
        prefill = self._by_request.pop(request, None)
        if prefill is None:
            return
        if request is not prefill.request:
            prefill.siblings.remove(request)
            return
        if prefill.is_running:
            self.running.remove(prefill)
        if prefill.siblings:
            prefill.num_uncached, prefill.request = prefill.num_left, prefill.siblings.pop(0)
        else:
            del self._prefills[prefill]

    def shorter_than(self, oldest: Prefill, may_admit: bool) -> list[Prefill]:
        """Those that may pass it, the shortest first."""
        most, passing = oldest.num_left // 2, self._prefills if may_admit else self.running
        return sorted((p for p in passing if p.num_left <= most), key=lambda p: p.num_left)


def _same_prompt(first: Request, second: Request) -> bool:
    """A resumed choice has tokens of its own, and so shares only what the prefix cache finds."""
    return (
        len(first.token_ids) > 1
        and not (first.num_generated or second.num_generated)
        and first.job.cache_salt == second.job.cache_salt
        and first.job.sampling.prompt_logprobs == second.job.sampling.prompt_logprobs
        and first.token_ids == second.token_ids
    )
