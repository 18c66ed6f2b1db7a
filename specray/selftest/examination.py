"""What each process of the self-test does: every model on its own device, and then on all."""

import gc
import json
from collections.abc import Callable, Sequence

import torch

from specray.errors import ConfigError, WeightsDoNotFitError
from specray.models.parallel import Group
from specray.protocol.checks import Check
from specray.protocol.jobs import Sampling
from specray.selftest import answers, timing
from specray.selftest.answers import Answer, Tolerance
from specray.selftest.findings import Checked, Finding, Place, Skipped, Timed
from specray.selftest.subjects import Subject
from specray.worker.checks.kernels import count_fewest_bits
from specray.worker.checks.log import describe_failure
from specray.worker.checks.requests import Requests
from specray.worker.resources import usable_cores
from specray.worker.runner import Runner

Send = Callable[[Finding], None]

_MAX_LEN = 512
_DRAFT_IDS = [1, 2, 3, 4]
_REPEATS = {"cpu": 5, "cuda": 30}
_READ_BYTES = {"cpu": 1 << 28, "cuda": 1 << 31}  # far more than any cache holds
# By `count_fewest_bits`, for sums in another order. A wrong context gives a difference of about 1.
_TOLERANCES = {8: Tolerance(0.4, 0.4), 16: Tolerance(0.2, 0.25), 32: Tolerance(0.02, 0.05)}


def examine(subjects: Sequence[Subject], group: Group, send: Send) -> None:
    """Processes on a CPU share it, so there only the first runs a model on its own."""
    for subject in subjects:
        on_gpu, expected = subject.settings.device == "cuda", None
        if on_gpu or not group.rank:
            place = Place(subject.name, f"cuda:{group.rank}" if on_gpu else "cpu")
            expected = _examine_alone(subject, place, send)
        everyones = [json.loads(text) for text in group.exchange(json.dumps(expected))]
        if group.size == 1 or not subject.may_be_sharded:
            continue
        place = Place(subject.name, f"{group.size} ranks")
        to_command = send if not group.rank else lambda _: None  # the ranks agree
        if group.size > subject.settings.model.num_heads:
            to_command(Skipped(place, "it has fewer attention heads than there are devices"))
        elif None in everyones[: group.size if on_gpu else 1]:
            to_command(Skipped(place, "it does not run on one device"))
        else:
            _run(subject, group, place, to_command, [Answer(*each) for each in everyones[0]])


def _examine_alone(subject: Subject, place: Place, send: Send) -> list[Answer] | None:
    """Returns its answers, none if it is too large for the device, or None if it cannot run."""
    try:
        return _run(subject, Group(), place, send, [])
    except WeightsDoNotFitError as error:
        send(Skipped(place, str(error)))
        return []
    except Exception as error:
        problem = str(error) if isinstance(error, ConfigError) else describe_failure(error)
        send(Checked(place, Check("start", "model", problem)))
        return None


def _run(
    subject: Subject, group: Group, place: Place, send: Send, on_one_rank: list[Answer]
) -> list[Answer]:
    """Starts the model as a server would, with its checks. Returns its plain answers."""
    settings = subject.settings
    gc.collect()  # the last model's runner is in a cycle of references
    num_threads = max(1, usable_cores() // group.size)
    torch.set_num_threads(num_threads)
    runner = subject.load(group, num_threads)
    runner.measure()
    requests = Requests(runner, answers.NUM_REQUESTS, min(_MAX_LEN, settings.max_model_len))
    for check in runner.checks.results:
        send(Checked(place, check))
    rounding, plain = _TOLERANCES[count_fewest_bits(runner)], answers.decode_plainly(requests)
    if on_one_rank:
        send(Checked(place, answers.compare_ranks(requests, on_one_rank, rounding)))
    allowed = answers.EXACT if _is_batch_invariant(runner) else rounding
    send(Checked(place, answers.compare_speculation(requests, plain, allowed)))
    if subject.is_timed:
        send(_time(requests, place))
    return plain


def _is_batch_invariant(runner: Runner) -> bool:
    ops = runner.model.ops
    has_c_kernels = ops.device.type == "cpu" and ops.name not in ("reference", "triton")
    is_native = runner.model.spec.is_native and not runner.checks.fallbacks
    return is_native and (has_c_kernels or runner.settings.batch_invariant)


def _time(requests: Requests, place: Place) -> Timed:
    """The ranks read their shares of the weights at the same time."""
    runner, kind = requests.runner, requests.runner.settings.device
    plain_s, verify_s = timing.time_steps(requests, 1, Sampling(), _DRAFT_IDS, _REPEATS[kind])
    bandwidth = timing.measure_bandwidth(runner.model.ops.device, _READ_BYTES[kind], _REPEATS[kind])
    num_bytes = timing.count_step_bytes(runner.settings)
    return Timed(place, num_bytes / runner.model.group.size / bandwidth, plain_s, verify_s)
