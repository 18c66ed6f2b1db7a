"""What the speculator remembers: how each proposer has done, overall and for each request."""

from collections import defaultdict

from specray.engine.calibration import Calibration, Tally
from specray.engine.messages import Draft
from specray.engine.request import Request

_FIRST_OUTPUT_LEN = 256.0  # expected of an answer, before any has ended


class TrackRecord:
    def __init__(self, model: str) -> None:
        self._model = model  # the name of the proposer that costs passes
        self._calibrations: dict[tuple[str, str], Calibration] = defaultdict(Calibration)
        # The draft model suits one text and not the next, so each lease has its own tally too.
        self._tallies: dict[int, Tally] = defaultdict(lambda: Tally(memory=24, prior_weight=8))
        self._output_lens: dict[str, float] = defaultdict(lambda: _FIRST_OUTPUT_LEN)  # by profile

    def calibration(self, request: Request, proposer: str = "") -> Calibration:
        return self._calibrations[request.job.speculation.profile, proposer or self._model]

    def model_chance(self, request: Request) -> float:
        """For a token that the draft model has not drafted yet."""
        return self._tallies[request.lease].share(self.calibration(request).chance)

    def chances(self, request: Request, draft: Draft) -> list[float]:
        if draft.confidences:
            return self.calibration(request, draft.proposer).chances(draft.confidences)
        return [self.model_chance(request)] * len(draft.token_ids)

    def remaining(self, request: Request) -> int:
        """An answer that has outrun the usual length is expected to run as long again."""
        usual = max(self._output_lens[request.job.speculation.profile], request.num_generated)
        return min(request.max_len - len(request.token_ids), int(usual))

    def grade(self, request: Request, draft: Draft) -> None:
        """Against the committed tokens, so that a draft teaches even if it was never verified."""
        calibration = self.calibration(request, draft.proposer)
        committed = request.token_ids[draft.position :]
        for i, (guess, token_id) in enumerate(zip(draft.token_ids, committed, strict=False)):
            calibration.record(
                draft.confidences[i] if draft.confidences else None, guess == token_id
            )
            if draft.proposer == self._model:
                self._tallies[request.lease].add(guess == token_id)
            if guess != token_id:
                break

    def doubt(self, request: Request) -> None:
        """Before a probe: the draft model's record is old, and must not outweigh the news."""
        self._tallies[request.lease].fade()
        self.calibration(request).overall.fade()

    def note_ending(self, request: Request) -> None:
        profile = request.job.speculation.profile
        self._output_lens[profile] += 0.1 * (request.num_generated - self._output_lens[profile])

    def release(self, leases: list[int]) -> None:
        for lease in leases:
            self._tallies.pop(lease, None)
