from array import array

from specray.engine.messages import Admission
from specray.worker.batch import Segment


class Sequence:
    """A request as a worker knows it."""

    def __init__(self, admission: Admission) -> None:
        self.lease = admission.lease
        self.token_ids = list(admission.token_ids)  # committed ones only
        self.num_prompt_tokens = admission.num_prompt_tokens
        self.sampling = admission.sampling
        self.blocks = array("i")

    def segment(self, start: int, num_tokens: int, num_logits: int) -> Segment:
        return Segment(self.token_ids[start : start + num_tokens], start, self.blocks, num_logits)
