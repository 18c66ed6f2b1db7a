"""The planner inside the engine, on made-up costs and a clock that follows them."""

import itertools
import math
import zlib
from collections import Counter

import pytest
import torch

from specray import SamplingParams, SpeculationParams
from specray.protocol.jobs import Job, Sampling, Speculation
from specray_kernels import noise
from specray_kernels.cpu import CpuOps
from tests.support.costs import roofline
from tests.support.scripted import (
    always,
    draft_model_of,
    drafter_of,
    overlapping,
    says,
    scripted_llm,
)

AUTO = Speculation(("draft",))


def fresh_text(context):
    """Never repeats, so lookup is of no use."""
    return {zlib.crc32(bytes(context)) % 200: 0.0}


class Bench:
    def __init__(self, folder, target=fresh_text, draft=None, **settings):
        self.right, self.time = True, 0.0
        draft = draft or (lambda context: target(context) if self.right else {201: 0.0})
        self.llm = scripted_llm(folder, target, draft, num_speculative_tokens="auto", **settings)
        self.engine, self.plans, self.steps = self.llm._engine, [], []
        speculator = self.engine.speculator
        self.engine._clock = speculator._clock = speculator.model._clock = lambda: self.time
        self._spy(draft_model_of(self.llm).links[0].executor, self.plans, 0.0)
        self._spy(self.engine._target, self.steps, 0.1)

    def _spy(self, executor, plans, seconds):
        def submit(plan, submit=executor.submit):
            plans.append(plan)
            self.time += seconds
            return submit(plan)

        executor.submit = submit

    def add(self, name, prompt=(0,), max_tokens=500, speculation=AUTO):
        self.engine.add(Job(name, list(prompt), max_tokens, Sampling(), speculation))

    def run(self, num_steps):
        """The tokens verified, and the drafter's calls, in that many steps."""
        self.plans.clear()
        drafted = sum(out.num_drafted for _ in range(num_steps) for out in self.engine.step())
        return drafted, sum(bool(plan.orders) for plan in self.plans)


def test_drafting_stops_under_load_and_resumes_after_it(tiny):
    bench = Bench(tiny)
    bench.add("first")
    assert bench.run(5)[0] >= 16
    for i in range(20):
        bench.add(str(i), [i + 1])
    bench.run(2)
    assert bench.run(100) == (0, 0)
    for i in range(20):
        bench.engine.abort(str(i))
    assert bench.run(5)[0] >= 20


def test_drafting_stops_at_zero_acceptance_but_for_rare_probes_and_recovers(tiny):
    bench = Bench(tiny, costs=roofline(draft_share=0.15, ridge=16))
    bench.add("a")
    bench.right = False
    bench.run(40)
    _, num_calls = bench.run(200)
    assert 1 <= num_calls <= 10
    bench.right = True
    for _ in range(200):
        if bench.run(1)[0] >= 4:
            break
    assert bench.run(4)[0] >= 16


def test_profiles_learn_apart(tiny):
    bench = Bench(tiny, costs=roofline(draft_share=0.3))
    bench.right = False
    for name in "abcdef":
        bench.add(name, speculation=AUTO._replace(profile="poems"))
        bench.run(20)
        bench.engine.abort(name)
    for profile, drafts in [("poems", False), ("code", True)]:
        bench.engine.speculator.model.orders.probes._credit_s = 0
        bench.add(profile, speculation=AUTO._replace(profile=profile))
        assert bool(bench.run(2)[0]) == drafts
        bench.engine.abort(profile)


def test_a_short_answer_to_a_long_prompt_never_reaches_the_drafter(tiny):
    bench = Bench(tiny)
    bench.add("short", range(1, 241), max_tokens=3)
    assert bench.run(3) == (0, 0)
    bench.add("long", range(240), max_tokens=200)
    assert bench.run(1) == (0, 2)  # to read the prompt, and to draft after the first token


def test_a_cached_prompt_is_free_only_if_the_drafter_has_read_it_too(tiny):
    bench = Bench(tiny)
    for speculation, max_tokens, drafts in [
        (Speculation(), 2, 0),
        (AUTO, 4, 0),
        (AUTO, 99, 1),
        (AUTO, 4, 1),
    ]:
        bench.add("a", range(240), max_tokens, speculation)
        assert bool(bench.run(2)[0]) == drafts
        bench.engine.abort("a")


def test_the_drafter_stops_early_when_it_is_unsure(tiny):
    def draft(context):
        """Right, and sure of it, but for every fourth position."""
        return {201: 0.0, 202: -0.01} if len(context) % 4 == 0 else fresh_text(context)

    bench = Bench(tiny, draft=draft, costs=roofline(ridge=16))
    bench.add("a")
    bench.run(60)
    passes, forward = [], drafter_of(bench.llm).runner.draft
    drafter_of(bench.llm).runner.draft = lambda *a, **k: passes.append(1) or forward(*a, **k)
    bench.run(10)
    assert min(plan.orders[0].num_tokens for plan in bench.plans) > 4
    assert len(passes) == 40


def test_a_strong_lookup_match_spares_the_draft_model(tiny):
    text = bytes(range(10, 200))
    bench = Bench(tiny, says(text[20:], after=210), proposers="draft,lookup")
    bench.add("a", text + text[:20], speculation=Speculation(("draft", "lookup")))
    bench.run(3)
    drafted, num_calls = bench.run(6)
    assert (drafted >= 6 * 7, num_calls) == (True, 0)


def test_forced_tokens_spare_the_draft_model_until_they_end(tiny):
    bench = Bench(tiny, lambda context: dict.fromkeys(range(200), -99.0) | {b"x"[0]: 0.0})
    pattern = {"regex": "a{40}[xy]{40}"}
    sampling = SamplingParams(temperature=0, max_tokens=80)
    (answer,) = bench.llm.generate([[0]], sampling, structured_outputs=pattern)
    assert answer.text == "a" * 40 + "x" * 40
    known, starts = 0, []
    for plan in bench.plans:
        known += sum(len(each.token_ids) for each in plan.admitted)
        known += sum(len(token_ids) for _, token_ids in plan.committed)
        starts += [known - 1 for order in plan.orders if order.num_tokens]
    assert 40 - 8 < starts[0] <= 41


def test_max_step_ms_cuts_a_prompt_only_while_someone_decodes(tiny):
    bench = Bench(tiny, max_step_ms=200)
    for name, expected in [("a", 100), ("b", 15)]:
        bench.add(name, [ord(name)] * 100, speculation=Speculation())
        bench.run(1)
        assert bench.steps[-1].chunks[-1].num_tokens == expected


def test_with_nothing_to_draft_steps_overlap_unless_they_are_long(tiny):
    for step_s, overlaps in [(0.005, True), (0.1, False)]:
        bench = Bench(tiny, proposers="draft,lookup")
        overlapping(bench.llm, roofline(step_s))
        bench.add("a", speculation=Speculation(("lookup",)))
        assert {bool(bench.run(1) and bench.engine._in_flight) for _ in range(45)} == {overlaps}


@pytest.mark.parametrize(
    "costs", [roofline(), roofline(ridge=2), roofline(ridge=64, draft_share=0.01)]
)
@pytest.mark.parametrize("max_step_ms", [None, 115])
def test_no_decision_changes_the_coupled_text(tiny, costs, max_step_ms):
    def target(context):
        return always([(0.8, 0.1, 0.1), (0.1, 0.3, 0.6), (0.5, 0.5, 0)][context[-1]])(context)

    settings = {"proposers": "draft,lookup", "num_speculative_tokens": "auto"}
    llm = scripted_llm(
        tiny, target, always((0.6, 0.2, 0.2)), costs, max_step_ms=max_step_ms, **settings
    )
    prompts = [[0], [1, 2], [2]]
    params = [SamplingParams(seed=i, max_tokens=40 * (i + 1) ** 2) for i in range(3)]
    plain = llm.generate(prompts, params, SpeculationParams(enabled=False))
    drafted = llm.generate(prompts, params, prediction=plain[2].text[5:])
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    assert drafted[2].speculation.accepted_tokens


class Chooser:
    """Walks through every way in which a run's random choices can fall."""

    def __init__(self):
        self.path, self.depth, self.weight = [], 0, 1.0

    def choose(self, probs):
        options = [(index, prob) for index, prob in enumerate(probs) if prob > 1e-6]
        if self.depth == len(self.path):
            self.path.append([0, len(options)])
        index, prob = options[self.path[self.depth][0]]
        self.depth, self.weight = self.depth + 1, self.weight * prob
        return index

    def advance(self):
        while self.path and self.path[-1][0] + 1 == self.path[-1][1]:
            self.path.pop()
        if self.path:
            self.path[-1][0] += 1
        self.depth, self.weight = 0, 1.0
        return bool(self.path)


def test_rejection_stays_exact_under_the_planner_by_enumeration(tiny, monkeypatch):
    """The draft model is sure after a 0 and unsure after a 1, which tempts a planner to cut."""
    chooser, target = Chooser(), (0.7, 0.3)

    def draft(context):
        return always([(0.95, 0.05), (0.5, 0.5)][context[-1]])(context)

    def sample(ops, logits, temperature, keys, first_id):
        ids = [chooser.choose(row.softmax(0).tolist()) for row in logits]
        return torch.zeros(len(ids)), torch.tensor(ids).int()

    def uniform(keys, ids):
        """A point in each stretch between the thresholds 0.3/0.5, 0.7/0.95 and 1."""
        cuts = [0, 0.3 / 0.5, 0.7 / 0.95, 1]
        widths = [high - low for low, high in itertools.pairwise(cuts)]
        return torch.tensor([[cuts[chooser.choose(widths)] + 0.01] for _ in keys])

    llm = scripted_llm(
        tiny, always(target), draft, acceptance="rejection", num_speculative_tokens="auto"
    )
    monkeypatch.setattr(CpuOps, "sample", sample)
    monkeypatch.setattr(noise, "uniform", uniform)
    speculator, outcomes, drafted = llm._engine.speculator, Counter(), set()
    while True:
        speculator.history.__init__("draft")
        (answer,) = llm.generate([[0]], SamplingParams(max_tokens=4))
        outcomes[tuple(answer.token_ids)] += chooser.weight
        drafted.add(answer.speculation.drafted_tokens)
        if not chooser.advance():
            break
    assert max(drafted) >= 3
    for tokens in itertools.product((0, 1), repeat=4):
        assert outcomes[tokens] == pytest.approx(math.prod(target[t] for t in tokens), abs=1e-5)
