"""Drafts leave the output's distribution alone, under both acceptance rules."""

import itertools
import math
from collections import Counter

import pytest
from scipy.stats import chisquare

from specray import SamplingParams
from specray_kernels.reference import ReferenceOps
from tests.support.scripted import always, scripted_llm

TARGET, DRAFT = (0.5, 0.3, 0.2), (0.2, 0.2, 0.6)
RULES = ["coupled", "rejection"]
UNLIKELY = 1e-4  # the seeds are fixed, so this is no flake rate


def draw(folder, rule, target, draft, k, num_answers=400, length=51, **sampling):
    llm = scripted_llm(
        folder, target, draft, acceptance=rule, num_speculative_tokens=k, max_num_seqs=100,
        max_num_batched_tokens=1000,
    )  # fmt: skip
    params = [SamplingParams(seed=i, max_tokens=length, **sampling) for i in range(num_answers)]
    return llm.generate([[0]] * num_answers, params)


def fit(answers, probs, size):
    """The p-value of the runs of `size` tokens. The first token has no draft, and is left out."""
    runs = Counter(
        run for each in answers for run in zip(*[iter(each.token_ids[1:])] * size, strict=False)
    )
    possible = list(itertools.product([i for i, prob in enumerate(probs) if prob], repeat=size))
    assert set(runs) <= set(possible)
    expected = [runs.total() * math.prod(probs[token] for token in run) for run in possible]
    return chisquare([runs[run] for run in possible], expected).pvalue


def acceptance(answers):
    stats = [each.speculation for each in answers]
    return sum(each.accepted_tokens for each in stats) / sum(each.drafted_tokens for each in stats)


@pytest.mark.parametrize("rule", RULES)
def test_20000_draws_follow_the_target_singly_and_jointly(tiny, rule):
    answers = draw(tiny, rule, always(TARGET), always(DRAFT), k=3)
    assert acceptance(answers) > 0.3
    assert min(fit(answers, TARGET, size) for size in (1, 2, 3)) > UNLIKELY


@pytest.mark.parametrize(
    ("rule", "draft", "expected"),
    [
        ("rejection", DRAFT, 0.6),
        ("coupled", DRAFT, 49 / 85),
        ("rejection", (0, 0, 1), 0.2),
        ("coupled", (0, 0, 1), 0.2),
    ],
)
def test_the_share_accepted_is_what_theory_says(tiny, rule, draft, expected):
    answers = draw(tiny, rule, always(TARGET), always(draft), k=1, length=81)
    assert acceptance(answers) == pytest.approx(expected, abs=0.011)  # three standard errors
    assert fit(answers, TARGET, 1) > UNLIKELY


def test_the_check_fails_when_the_residual_is_replaced_by_the_target(tiny, monkeypatch):
    reject = ReferenceOps.reject

    def resample_from_the_target(ops, logits, temperature, keys, drafted, *draft):
        target = logits.clone()
        reject(ops, logits, temperature, keys, drafted, *draft)
        rejected = logits.gather(1, drafted.clamp(min=0)[:, None].long())[:, 0].isinf()
        logits[rejected] = target[rejected]

    monkeypatch.setattr(ReferenceOps, "reject", resample_from_the_target)
    answers = draw(tiny, "rejection", always(TARGET), always(DRAFT), k=3, num_answers=100)
    assert fit(answers, TARGET, 1) < UNLIKELY


@pytest.mark.parametrize("rule", RULES)
def test_a_target_that_depends_on_its_context_keeps_its_joint_distribution(tiny, rule):
    chain = [TARGET, (0.1, 0.2, 0.7), (0.3, 0.6, 0.1)]
    answers = draw(
        tiny, rule, lambda context: always(chain[context[-1]])(context), always(DRAFT),
        k=2, num_answers=5000, length=4,
    )  # fmt: skip
    counts = Counter(tuple(each.token_ids) for each in answers)
    paths = list(itertools.product(range(3), repeat=4))
    probs = [math.prod(chain[a][b] for a, b in itertools.pairwise((0, *path))) for path in paths]
    assert chisquare([counts[path] for path in paths], [5000 * p for p in probs]).pvalue > UNLIKELY


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"min_p": 0.25}, (2 / 3, 1 / 3, 0)),
        ({"top_k": 2}, (2 / 3, 1 / 3, 0)),
        ({"top_p": 0.7}, (2 / 3, 1 / 3, 0)),
        ({"temperature": 0.5}, (36 / 46, 9 / 46, 1 / 46)),
        ({"logit_bias": {2: math.log(11)}}, (0.3, 0.15, 0.55)),
    ],
)
def test_settings_hold_at_every_position_of_a_draft(tiny, rule, sampling, expected):
    answers = draw(tiny, rule, always((0.6, 0.3, 0.1)), always(DRAFT), 4, 80, **sampling)
    assert acceptance(answers) > 0
    assert fit(answers, expected, 2) > UNLIKELY
