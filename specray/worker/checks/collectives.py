"""Compares the ways to sum and gather with results that every rank can compute alone."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from specray.errors import ConfigError
from specray.models.collectives import GatherWay, SumWay, add_in_order
from specray.models.parallel import Group
from specray.protocol.checks import Check
from specray.worker.checks.log import describe_failure

if TYPE_CHECKING:
    from specray.worker.runner import Runner

_NUM_ROWS = (1, 5, 16, 512)  # NCCL chooses its algorithm by the size

Way = TypeVar("Way", SumWay, GatherWay)
Terms = Sequence[Tensor]  # a tensor for each rank, all of which every rank knows
Trial = Callable[[], tuple[Tensor, Tensor, float]]  # gives a result, the right one, a tolerance


def prepare_collectives(runner: "Runner") -> None:
    """All ranks must call this together."""
    runner.model.group.prepare(runner.model.ops.device, runner.settings.batch_invariant)


def check_collectives(runner: "Runner") -> None:
    """All ranks must call this together. They all drop the ways that fail on any of them."""
    group = runner.model.group
    if group.size == 1:
        return
    cases = _make_cases(runner)
    with group.in_step():
        # Gathers come first, since the last way to sum is made of one.
        for gather in list(group.gather_ways):
            trials = [partial(_try_gather, gather, terms, group.rank) for terms in cases]
            if _keep_or_drop(runner, gather, group.gather_ways, trials):
                break
        for way in list(group.sum_ways):
            taken = [terms for terms in cases if not way.takes or way.takes(terms[0])]
            trials = [partial(_try_sum, way, terms, group.rank) for terms in taken]
            if _keep_or_drop(runner, way, group.sum_ways, trials) and not way.takes:
                break


def _make_cases(runner: "Runner") -> list[Terms]:
    """Drawn on the host, since different GPUs draw different numbers from one seed."""
    model, generator = runner.model, torch.Generator().manual_seed(0)
    cases: list[Terms] = []
    for num_rows in _NUM_ROWS:
        shape = model.group.size, num_rows, model.spec.hidden_size
        values = torch.randn(shape, generator=generator)
        cases.append(values.to(model.ops.device, model.ops.activation_dtype).unbind())
    return cases


def _try_gather(way: GatherWay, terms: Terms, rank: int) -> tuple[Tensor, Tensor, float]:
    return torch.stack(way.run(terms[rank].clone())), torch.stack(list(terms)), 0.0


def _try_sum(way: SumWay, terms: Terms, rank: int) -> tuple[Tensor, Tensor, float]:
    # In another order, each addition may round another way.
    tolerance = 0.0 if way.in_rank_order else len(terms) * torch.finfo(terms[0].dtype).eps
    return way.run(terms[rank].clone()), add_in_order([terms[0].clone(), *terms[1:]]), tolerance


def _keep_or_drop(runner: "Runner", way: Way, ways: list[Way], trials: Sequence[Trial]) -> bool:
    """Whether the way passed on all ranks. If not, it is removed from `ways`."""
    checks = [_run_trial(runner.model.group, way.name, trial) for trial in trials]
    spares = ways[ways.index(way) + 1 :]
    failures = runner.checks.record(checks, spares[0].name if spares else "nothing else")
    if failures and not spares:
        raise ConfigError(
            f"the ranks cannot exchange tensors: their last way, {way.name}, "
            f"{failures[0].problem}. Check the links between the devices, or set "
            "--tensor-parallel-size 1"
        )
    if failures:
        ways.remove(way)
    return not failures


def _run_trial(group: Group, name: str, trial: Trial) -> Check:
    problem, error, digest = None, None, ""
    try:
        result, expected, tolerance = trial()
        result, expected = result.cpu().float(), expected.cpu().float()
        difference = (result - expected).abs().nan_to_num(nan=1e30).max()
        error = float(difference / expected.abs().max())
        digest = str(zlib.crc32(result.contiguous().numpy().data))
        if error > tolerance:
            problem = f"is wrong by {error:.2g} of the largest value"
    except Exception as raised:
        problem = describe_failure(raised)
    try:
        digests = group.exchange("" if problem else digest)
    except RuntimeError as timeout:
        # Nothing can take over: the other ranks still wait inside the collective.
        raise ConfigError(
            f"the collective {name} {problem or 'ended'} on rank {group.rank}, "
            "and did not return on another rank"
        ) from timeout
    if all(digests) and len(set(digests)) > 1:
        problem = "gives the ranks different results"
    return Check("collective", name, problem, error)
