"""Fits a head to what the target goes on to say.

A whole LM head has too many weights to learn from a few answers. So the target's own is kept, and a
square matrix is learnt in front of it; their product is saved.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_NUM_LABELS, _LABEL_TEMPERATURE = 4, 0.5  # a position's label is the target's best few tokens
_NUM_COMMON, _NUM_RANDOM = (
    1024,
    512,
)  # tokens that stand for the vocabulary, beside a batch's labels
_BATCH_SIZE = 512
_LEARNING_RATE, _DROPOUT = 2e-3, 0.4


class Examples(NamedTuple):
    """Answers, end to end, on the host."""

    states: Tensor  # [N, hidden size]
    num_left: Tensor  # [N] positions that follow in the same answer
    label_ids: Tensor  # [N, labels], the likeliest first
    label_probs: Tensor

    @classmethod
    def of(cls, answers: Sequence[Tensor], lm_head: Tensor) -> "Examples":
        states = torch.cat(list(answers))
        num_left = torch.cat([torch.arange(len(answer)).flip(0) for answer in answers])
        tops = [(x.to(lm_head) @ lm_head.T).topk(_NUM_LABELS) for x in states.split(_BATCH_SIZE)]
        logits, ids = (torch.cat(column).cpu() for column in zip(*tops, strict=True))
        return cls(states, num_left, ids, (logits / _LABEL_TEMPERATURE).softmax(1))

    def reaching(self, distance: int) -> Tensor:
        return (self.num_left >= distance).nonzero()[:, 0]


class Student(nn.Module):
    """One Medusa head. It standardises the states, which `export` folds into its weights."""

    def __init__(self, examples: Examples, lm_head: Tensor, distance: int) -> None:
        super().__init__()
        self._lm_head = lm_head
        self._distance = distance
        sample = examples.states[:: 1 + len(examples.states) // 20_000].to(lm_head)
        self._mean, self._spread = sample.mean(0), sample.std(0).nan_to_num() + 1e-3
        size = lm_head.shape[1]
        self.block = nn.Linear(size, size, device=lm_head.device)
        self.mix = nn.Linear(size, size, bias=False, device=lm_head.device)
        nn.init.zeros_(self.mix.weight)

    def forward(self, states: Tensor) -> Tensor:
        states = states.to(self._lm_head)
        centred = F.dropout(states - self._mean, _DROPOUT, self.training)
        inner = F.silu(self.block(centred / self._spread) * self._spread)
        mixed: Tensor = self.mix((self._mean + centred + inner) / self._spread)
        return mixed

    def fit(self, examples: Examples, num_epochs: int, advance: Callable[[float], None]) -> None:
        """`advance` gets each step's share of the work."""
        rows = examples.reaching(self._distance)
        batches = [
            batch
            for _ in range(num_epochs)
            for batch in rows[torch.randperm(len(rows))].split(_BATCH_SIZE)
        ]
        counts = examples.label_ids.flatten().bincount(minlength=len(self._lm_head))
        common = counts.argsort(descending=True)[:_NUM_COMMON]
        optimizer = torch.optim.AdamW(self.parameters(), _LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
        for batch in batches:
            optimizer.zero_grad()
            self._loss(examples, batch, common).backward()
            optimizer.step()
            schedule.step()
            advance(1 / len(batches))
        self.eval()

    @torch.no_grad()
    def accuracy(self, examples: Examples) -> float:
        """How often its best token is the target's."""
        rows = examples.reaching(self._distance)
        guesses = [
            (self(examples.states[batch]) @ self._lm_head.T).argmax(1).cpu()
            for batch in rows.split(_BATCH_SIZE)
        ]
        return float(
            (torch.cat(guesses) == examples.label_ids[rows + self._distance, 0]).double().mean()
        )

    @torch.no_grad()
    def export(self, lm_head: Tensor) -> dict[str, Tensor]:
        """By Medusa's names, for this LM head, and in its type."""
        weight = self._spread[:, None] * self.block.weight / self._spread
        tensors = {
            "0.linear.weight": weight,
            "0.linear.bias": self._spread * self.block.bias - weight @ self._mean,
            "1.weight": lm_head.float() @ (self.mix.weight / self._spread),
        }
        return {name: tensor.to("cpu", lm_head.dtype) for name, tensor in tensors.items()}

    def _loss(self, examples: Examples, rows: Tensor, common: Tensor) -> Tensor:
        """Cross-entropy, with the rare tokens' part of the denominator taken from a sample."""
        device, labels = self._lm_head.device, rows + self._distance
        known = torch.cat([common, examples.label_ids[labels].flatten()]).unique()
        rest = torch.ones(len(self._lm_head), dtype=torch.bool).index_fill_(0, known, False)
        rare = rest.nonzero()[:, 0]
        sample = rare[torch.randperm(len(rare))[:_NUM_RANDOM]]
        weights = torch.ones(len(known) + len(sample), device=device)
        weights[len(known) :] = len(rare) / max(1, len(sample))
        columns = self._lm_head[torch.cat([known, sample]).to(device)]
        logprobs = F.linear(self(examples.states[rows]), columns, weights.log()).log_softmax(1)
        places = torch.searchsorted(known, examples.label_ids[labels]).to(device)
        return -(logprobs.gather(1, places) * examples.label_probs[labels].to(device)).sum(1).mean()
