"""Keeps the totals, and corrects the cost curves by what steps really took."""

from specray.engine.speculator import Outcome, Totals
from specray.speculation.planner import Planner
from specray.speculation.sources import count_depths

_MEMORY = 0.99  # of the estimated speed-up, for each decoding step


class StepTimer:
    def __init__(self, planner: Planner, totals: Totals) -> None:
        self._planner = planner
        self._totals = totals
        self._waited_s = 0.0  # for the draft model, since the last step
        self._steps: list[tuple[Outcome, float]] = []  # that the curves have not seen yet
        # Of recent decoding steps: what their tokens would have taken plainly, and what they took.
        self._plain_s = self._taken_s = 0.0

    def note_wait(self, seconds: float) -> None:
        self._waited_s += seconds

    def note_step(self, outcome: Outcome) -> None:
        totals, head_s = self._totals, outcome.result.draft_s
        if outcome.step.plan.chunks:
            totals.num_passes += 1
            # With two plans in flight, part of the head's time may lie before this step's.
            totals.verify_s += max(0.0, outcome.seconds - head_s)
            totals.draft_s += self._waited_s + head_s
        # A prompt's tokens need no logits, and a drafter may be reading beside the target.
        if outcome.result.verdicts and not outcome.step.prefilling:
            self._steps.append((outcome, self._waited_s))
        self._waited_s = 0.0

    def update_costs(self) -> None:
        """This takes a while, so it is left until the target is busy."""
        verify = self._planner.costs.verify
        for (step, (verdicts, drafts, head_s), seconds, _), waited_s in self._steps:
            size, load, verify_s = len(verdicts), step.load, seconds - head_s
            num_drafted = sum(verdict.num_drafted for verdict in verdicts)
            num_pairs = (size + num_drafted) * load.decoding_context
            verify.observe([size + num_drafted], load.context, verify_s, num_pairs)
            if drafts:
                self._planner.observe_drafting(count_depths(drafts), load, head_s)
            plain_s = float(verify(size, load.context, load.context)) if num_drafted else verify_s
            num_committed = sum(len(verdict.token_ids) for verdict in verdicts)
            self._plain_s = _MEMORY * self._plain_s + plain_s * num_committed / size
            self._taken_s = _MEMORY * self._taken_s + seconds + waited_s
            self._totals.speed_up = self._plain_s / self._taken_s if self._taken_s else 1.0
        self._steps.clear()
