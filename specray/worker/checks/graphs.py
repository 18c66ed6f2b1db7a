"""Compares each graph, or on a CPU each kind of replay, with the eager run of what it recorded.

Both run on the same buffers, from the same state, so even padding and tiles are alike. Work goes on
from the eager result, so all ranks run the same collectives whatever each of them finds.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor

from specray.protocol.checks import Check
from specray.worker.batch import Inputs
from specray.worker.capture import Launch
from specray.worker.checks.differences import measure_error
from specray.worker.checks.log import describe_failure
from specray.worker.checks.scene import Role, Scene
from specray.worker.graphs import Buckets, Epilogue, Forward, Graphs
from specray.worker.runner import Runner

_TOLERANCE = 0.02
_REORDERED_TOLERANCE = 0.25  # inside a graph NCCL may add in another order, and change an expert
_REPLAYED_SIZES = 1, 7

Run = Callable[[], Sequence[Tensor]]  # returns the results that are to be compared


def check_graphs(runner: Runner, verifies: bool) -> None:
    """Before any request, on all ranks together. A target `verifies`; a draft model does not."""
    if not (runner.graphs or runner.replays.enabled) or not Scene.fits(runner):
        return
    role = Role.VERIFY if verifies else Role.DRAFT
    with runner.step():
        scene = Scene(runner)
        if runner.graphs:
            checks = list(_check_graphs(scene, runner.graphs, role))
        else:
            checks = list(_check_replays(scene, role))
        scene.clear()
    runner.record_graph_checks(checks)


def _check_graphs(scene: Scene, graphs: Graphs, role: Role) -> Iterator[Check]:
    def check(name: str, buckets: Buckets, role: Role) -> Iterator[Check]:
        for inputs in buckets.inputs:
            segments = scene.vary(role, inputs.shape.num_tokens)
            inputs.load(segments)
            logits = buckets.logits[: segments.shape.num_logits]
            for part in buckets.list_parts(inputs):
                replay, run = graphs.replays[part, inputs], partial(buckets.run, part, inputs)
                if isinstance(part, Epilogue):
                    scene.favor_tree(logits)
                    padded = buckets.logits[: inputs.shape.num_logits]
                    call = partial(_call_epilogue, scene, part, inputs, padded)
                    runs = partial(call, replay), partial(call, run)
                    yield _compare(scene, part.name, *runs, part.outputs)
                else:
                    runs = partial(_call_pass, logits, replay), partial(_call_pass, logits, run)
                    yield _compare(scene, name, *runs)
            inputs.clear()

    yield from check("the model", graphs.of_model, role)
    if graphs.of_head:
        yield from check("the head", graphs.of_head, Role.HEAD)


def _call_pass(logits: Tensor, launch: Launch) -> list[Tensor]:
    launch()
    return [logits]


def _call_epilogue(
    scene: Scene, epilogue: Epilogue, inputs: Inputs, logits: Tensor, launch: Launch
) -> list[Tensor]:
    """The requests do not advance, so that the next epilogue can follow the same pass."""
    state = [*scene.table, inputs.batch.offsets]
    rewind = _save([logits, *state])
    launch()
    results = [*epilogue.outputs, *(each.clone() for each in state)]
    rewind()
    return results


def _check_replays(scene: Scene, role: Role) -> Iterator[Check]:
    runner = scene.runner
    passes = [("the model", runner.model_pass, role)]
    passes += [("the head", stage, Role.HEAD) for stage in runner.head_passes]

    def replay(forward: Forward, inputs: Inputs) -> list[Tensor]:
        return [runner.replays.run(forward, inputs)]

    def run(forward: Forward, inputs: Inputs) -> list[Tensor]:
        return [forward(inputs)]

    for size in _REPLAYED_SIZES:
        for name, forward, own_role in passes:
            segments = scene.vary(own_role, size, backwards=True)
            inputs = runner.new_inputs(segments.shape)
            inputs.load(segments)
            both = partial(replay, forward, inputs), partial(run, forward, inputs)
            replay(forward, inputs)  # a shape's first pass is eager, and its second is recorded
            checks = [_compare(scene, name, *both)]
            inputs.load(scene.vary(own_role, size))
            checks.append(_compare(scene, name, *both))
            yield from (each for each in checks if each.problem or runner.replays.enabled)


def _compare(
    scene: Scene, name: str, replay: Run, run: Run, outputs: Sequence[Tensor] = ()
) -> Check:
    rewind, problem = _save([*scene.caches, *outputs]), None
    try:
        results = replay()
    except Exception as cause:
        problem = describe_failure(cause)
        results = run()  # the other ranks wait in the replay's collectives
    actual = (*(each.clone() for each in results), *scene.summarize_caches())
    rewind()
    error = measure_error("graph", actual, (*run(), *scene.summarize_caches()))
    in_order = all(way.in_rank_order for way in scene.runner.model.group.sum_ways)
    if not problem and error > (_TOLERANCE if in_order else _REORDERED_TOLERANCE):
        problem = f"is off by {error:.1%}"
    return Check("graph", f"of {name}", problem, error)


def _save(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """The function puts their present values back."""
    copies = [each.clone() for each in tensors]

    def rewind() -> None:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)

    return rewind
