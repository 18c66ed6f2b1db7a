"""How memory is split between paged caches and recurrent states, at Qwen3.5-27B's sizes."""

import pytest

from specray.engine.sizing import size_drafter_caches, size_target_caches
from specray.errors import ConfigError
from specray.protocol.caches import FULL_CONTEXT, RECURRENT, Limits, MemoryReport

MIB = 2**20
LIMITS = Limits(16, max_model_len=2**18, max_num_seqs=256, max_num_batched_tokens=2048)
ANY = 10**9  # tokens


def report(free_mib, block_mib=1.0, state_mib=144, device="gpu"):
    block_bytes = {FULL_CONTEXT: int(block_mib * MIB), RECURRENT: state_mib * MIB}
    return MemoryReport(device, free_mib * MIB, 0, block_bytes)


@pytest.mark.parametrize(
    ("free_mib", "least", "most", "num_blocks", "num_states"),
    [
        (14_400, 512, ANY, 7200, 50),  # half each
        (14_400, 2**17, ANY, 8192, 43),  # a context that was asked for takes memory from the states
        (14_400, 4096, 4096, 256, 98),  # few tokens leave it to them
        (300_000, 512, ANY, 189_408, 768),  # three states a request are enough
    ],
)
def test_states_get_what_the_paged_caches_leave(free_mib, least, most, num_blocks, num_states):
    size = size_target_caches([report(free_mib)], [], LIMITS, least, most)
    assert size[:2] == (16 * num_blocks, {FULL_CONTEXT: num_blocks, RECURRENT: num_states})


def test_a_context_is_refused_only_if_it_leaves_no_room_for_two_states():
    size_target_caches([report(8192 + 288)], [], LIMITS, 2**17, ANY)
    with pytest.raises(ConfigError, match=r"0\.25 GiB of memory are missing"):
        size_target_caches([report(8192 + 32)], [], LIMITS, 2**17, ANY)


def test_the_states_fit_the_rank_whose_state_is_largest():
    ranks = [report(14_400, state_mib=72), report(14_400, device="another gpu")]
    size = size_target_caches(ranks, [], LIMITS, 512, ANY)
    assert size.num_blocks == {FULL_CONTEXT: 7200, RECURRENT: 50}


@pytest.mark.parametrize("least", [512, 2**17])
def test_a_draft_model_on_the_same_device_gets_as_many_tokens_and_states(least):
    everyone = target, drafter = report(14_400), report(14_400, block_mib=0.25, state_mib=16)
    size = size_target_caches([target], [drafter], LIMITS, least, ANY)
    assert size_drafter_caches(drafter, everyone, LIMITS, size.num_tokens) == size
    used_mib = 1.25 * size.num_blocks[FULL_CONTEXT] + 160 * size.num_blocks[RECURRENT]
    assert 14_400 - 160 < used_mib <= 14_400
