"""Heads' logits against slow implementations, and what is refused."""

import pickle

import pytest
import torch
from torch.testing import assert_close

from specray import LLM
from specray.errors import ConfigError
from specray.worker.batch import Segment
from specray.worker.loading import load_runner
from tests.support.heads import (
    KINDS,
    Eagle,
    Glm,
    Medusa,
    NormedEagle,
    SpeculatorsEagle,
    hidden_states,
    save_random_pair,
)
from tests.support.logits import SCATTERED, settings_for
from tests.support.ranks import on_ranks
from tests.support.tiny import GLM, VOCAB_SIZE, edit_json, save_model

TOKENS = torch.randint(VOCAB_SIZE, (36,), generator=torch.Generator().manual_seed(0)).tolist()


def draft_and_verify(runner, use_graphs):
    """Yields the known tokens, a draft so far, and the head's logits for its next token."""
    runner.allocate(16, use_graphs)
    for part in runner._cache:
        part.fill_(torch.nan)
    for start, end in [(0, 8), (8, 13)]:
        runner.forward([Segment(TOKENS[start:end], start, SCATTERED, 0)])
    last = 13
    for num_accepted in (0, 3, 1, 0, 2):
        draft = [*TOKENS[last + 1 :][:num_accepted], 7, 8, 9][:3]
        inputs = [TOKENS[last], *draft]
        for step in range(3):
            logits = runner.draft(step, [Segment([inputs[step]], last + step, SCATTERED, 1)])
            yield TOKENS[: last + 1], draft[:step], logits[0].clone()
        runner.forward([Segment(inputs, last, SCATTERED, 4)])
        last += num_accepted + 1


def check_logits(target, head, settings, sizes):
    settings = settings_for(settings["model"], speculative_model=settings["speculative_model"])

    def run(group):
        return list(draft_and_verify(load_runner(settings, group, 1), use_graphs=group.size == 2))

    for size in sizes:
        for known, draft, logits in (each for rank in on_ranks(size, run) for each in rank):
            states = hidden_states(target, torch.tensor([known[:-1]]))
            expected = head(states, torch.tensor([known[1:] + draft]))[0, -1, :VOCAB_SIZE]
            assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", [*KINDS, NormedEagle])
def test_draft_logits_across_rejections_on_one_to_three_ranks(tmp_path, kind):
    check_logits(*save_random_pair(tmp_path, kind), [1, 2, 3])


def test_transformers_reads_the_glm_fixture_as_the_oracle_has_it(tmp_path):
    """So the fixture's names are the published ones."""
    from transformers.modeling_layers import MtpModel

    target, head, _ = save_random_pair(tmp_path, Glm)
    # It knows the MTP layers of the published sizes by their numbers.
    target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    loaded = MtpModel.from_pretrained(target)
    assert_close(loaded.layers[0].state_dict(), head.layer.state_dict())


@pytest.mark.parametrize("kind", [SpeculatorsEagle, NormedEagle])
def test_a_head_that_the_speculators_library_wrote_and_ran(tmp_path, kind):
    pytest.importorskip(
        "speculators", reason="needs speculators, whose pin of transformers conflicts with ours"
    )
    from speculators.config import SpeculatorsConfig, VerifierConfig
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    target, head, settings = save_random_pair(tmp_path, kind)
    about = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig.from_config(target.config, name_or_path=settings["model"]),
    )
    config = Eagle3SpeculatorConfig(speculators_config=about, **head.describe())
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = Eagle3DraftModel(config)
    assert not theirs.load_state_dict(head.tensors(), strict=False).unexpected_keys
    theirs.save_pretrained(tmp_path / "theirs")
    check_logits(target, head, settings | {"speculative_model": tmp_path / "theirs"}, [1])

    tokens, seen = torch.tensor([TOKENS]), []
    states = hidden_states(target, tokens[:, :-1])
    theirs.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits))
    tapped = torch.cat([states[tap] for tap in head.taps], 2)
    theirs(tapped, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=1)
    assert_close(seen[0], head(states, tokens[:, 1:])[..., head.IDS], atol=2e-4, rtol=0)


def test_a_glm_without_its_mtp_layer_serves_without_it(tmp_path):
    folder = save_model(tmp_path, **GLM)
    assert LLM(folder)._proposers == ("lookup",)
    with pytest.raises(ConfigError, match="proposer head needs a speculative_model"):
        LLM(folder, proposers="head")


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        (Medusa, {"medusa_num_heads": 5}, "lacks the tensor 4.0.linear"),
        (Medusa, {"medusa_num_heads": "many"}, "must be positive"),
        (Eagle, {"hidden_size": 96}, "hidden size of 96"),
        (Eagle, {"num_hidden_layers": 2}, "only heads of one"),
        (Eagle, {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}}, "target has 8"),
        (SpeculatorsEagle, {"speculators_model_type": "dflash"}, "'dflash' is not supported"),
        (SpeculatorsEagle, {"fc_norm": False}, "does not account for, such as fc_norm"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tmp_path, kind, changes, named):
    *_, settings = save_random_pair(tmp_path, kind)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ConfigError, match=named):
        LLM(**settings)


@pytest.mark.parametrize("damage", ["cut", "objects", "missing"])
def test_a_bad_pickle_is_refused(tmp_path, damage):
    *_, settings = save_random_pair(tmp_path, Medusa)
    path = tmp_path / "medusa_lm_head.pt"
    contents = {"cut": path.read_bytes()[:999], "objects": pickle.dumps({"0": tmp_path}, 2)}
    path.unlink() if damage == "missing" else path.write_bytes(contents[damage])
    with pytest.raises(ConfigError, match=r"medusa_lm_head\.pt"):
        LLM(**settings)
