"""A predictable language, and tiny targets and heads that have learnt it.

A text repeats one cycle of letters. Two cycles have the same letters in different orders, so the
next letter follows from the last two, and not from the last alone.
"""

import copy

import torch
import torch.nn.functional as F

from tests.support.heads import Eagle, hidden_states
from tests.support.tiny import load_oracle, one_thread, save_model

LETTERS = Eagle.IDS[11:22].tolist()
CYCLES = [[LETTERS[i * stride % 11] for i in range(11)] for stride in (1, 3)]
_NUM_STEPS, _BATCH_SIZE = 50, 7
_trained_targets = {}  # their weights, by their settings


def make_text(cycle, start, length):
    return [CYCLES[cycle][(start + i) % 11] for i in range(length)]


TEXTS = torch.tensor([make_text(cycle, start, 24) for cycle in (0, 1) for start in range(11)])


def fit(module, loss):
    """`loss` takes rows of TEXTS. A third of them in each step teaches about as well as all."""
    optimizer = torch.optim.Adam(module.requires_grad_().parameters(), lr=1e-2, fused=True)
    with one_thread():
        for step in range(_NUM_STEPS):
            optimizer.zero_grad()
            loss((3 * torch.arange(_BATCH_SIZE) + step) % len(TEXTS)).backward()
            optimizer.step()
    module.requires_grad_(False)


def save_fluent_target(folder, **settings):
    target, key = load_oracle(save_model(folder, **settings)), repr(settings)

    def loss(rows):
        logits = target(TEXTS[rows], use_cache=False).logits
        return F.cross_entropy(logits[:, 1:-1].mT, TEXTS[rows, 2:])

    if key not in _trained_targets:
        fit(target, loss)
        _trained_targets[key] = copy.deepcopy(target.state_dict())
    target.load_state_dict(_trained_targets[key])
    target.save_pretrained(folder)
    return target


def save_trained_pair(folder, kind):
    """The settings of an LLM."""
    target = save_fluent_target(folder / "target", **kind.target_settings)
    head, states = kind(target), hidden_states(target, TEXTS)
    fit(head, lambda rows: head.loss([state[rows] for state in states], TEXTS[rows]))
    return {"model": folder / "target", "speculative_model": head.save(folder, folder / "target")}
