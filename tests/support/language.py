"""A predictable language, and tiny targets and heads that have learnt it.

A text repeats one cycle of letters. Two cycles have the same letters in different orders, so the
next letter follows from the last two, and not from the last alone.
"""

import torch
import torch.nn.functional as F

from tests.support.heads import Eagle, hidden_states
from tests.support.tiny import load_oracle, save_model

LETTERS = Eagle.IDS[11:22].tolist()
CYCLES = [[LETTERS[i * stride % 11] for i in range(11)] for stride in (1, 3)]


def make_text(cycle, start, length):
    return [CYCLES[cycle][(start + i) % 11] for i in range(length)]


TEXTS = torch.tensor([make_text(cycle, start, 24) for cycle in (0, 1) for start in range(11)])


def fit(module, loss, num_steps):
    optimizer = torch.optim.Adam(module.requires_grad_().parameters(), lr=1e-2)
    for _ in range(num_steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    module.requires_grad_(False)


def save_fluent_target(folder, **settings):
    target = load_oracle(save_model(folder, **settings))
    fit(target, lambda: F.cross_entropy(target(TEXTS).logits[:, 1:-1].mT, TEXTS[:, 2:]), 50)
    target.save_pretrained(folder)
    return target


def save_trained_pair(folder, kind):
    """The settings of an LLM."""
    target = save_fluent_target(folder / "target", **kind.target_settings)
    head, states = kind(target), hidden_states(target, TEXTS)
    fit(head, lambda: head.loss(states, TEXTS), 50)
    return {"model": folder / "target", "speculative_model": head.save(folder, folder / "target")}
