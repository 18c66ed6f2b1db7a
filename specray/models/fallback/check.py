"""The check at load: a few prompts through the unchanged module, and through the paged path.

Both run in float32, whatever the weights are stored as. In 16 bits, rounding moves the logits by
percents, which is more than some faults do.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from specray.errors import ConfigError
from specray.models.fallback.architecture import list_layers
from specray.models.fallback.model import FallbackModel
from specray_kernels import Ragged

PROMPT_LEN = 12
_BLOCK_SIZE = 16  # so a prompt takes one block
_FIRST_CHUNKS = (2, 3, 4, 5)  # one prompt for each
_TOLERANCE = 1e-3  # of the spread of a token's logits


def make_prompts(vocab_size: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocab_size, (len(_FIRST_CHUNKS), PROMPT_LEN), generator=generator)


@contextmanager
def in_float32(module: Any, device: torch.device) -> Iterator[set[nn.Module]]:
    """A layer's weights are widened on the device only while it runs, and the others throughout.

    It yields the set of the modules that have been called.
    """
    called: set[nn.Module] = set()
    stored = {each: each.data for each in (*module.parameters(), *module.buffers())}
    own = {layer: {*layer.parameters(), *layer.buffers()} for layer in list_layers(module)}

    def widen(tensors: set[Tensor]) -> None:
        for each in tensors:
            each.data = stored[each].to(device, torch.float32 if each.is_floating_point() else None)

    def restore(tensors: set[Tensor]) -> None:
        for each in tensors:
            each.data = stored[each]

    with ExitStack() as stack:
        for each in module.modules():
            stack.enter_context(each.register_forward_pre_hook(lambda x, _: called.add(x)))
        for layer in own:
            stack.enter_context(layer.register_forward_pre_hook(lambda x, _: widen(own[x])))
            stack.enter_context(layer.register_forward_hook(lambda x, *_: restore(own[x])))
        stack.callback(restore, set(stored))
        widen(set(stored).difference(*own.values()))
        yield called


def run_paged(model: FallbackModel, prompts: Tensor) -> Tensor:
    """[prompts, PROMPT_LEN, V]: from a first chunk, a draft that is partly right, and the rest."""
    ops, vocab_size = model.ops, model.spec.vocab_size
    shapes = [
        (2, len(prompts) + 1, x.num_heads, _BLOCK_SIZE, x.head_dim) for x in model.cache_specs
    ]
    caches = [torch.zeros(x, dtype=ops.activation_dtype, device=ops.device) for x in shapes]
    logits = torch.zeros(*prompts.shape, vocab_size)

    def run(spans: list[range], num_nodes: int = 0, num_wrong: int = 0) -> None:
        token_ids = [prompts[request, span].clone() for request, span in enumerate(spans)]
        for each in token_ids if num_wrong else ():
            each[-num_wrong:] = (each[-num_wrong:] + 1) % vocab_size
        ragged = _make_ragged(spans, num_nodes, model.spec.max_positions - 1, ops.device)
        raggeds = {each.group: ragged for each in model.cache_specs}
        batch = torch.cat([*token_ids, prompts[0, :1]]).to(ops.device, torch.int32)
        rows = model.logits(model.forward(batch, caches, raggeds).normed[:-1]).cpu()
        for request, part in enumerate(rows.split([len(span) for span in spans])):
            logits[request, spans[request]] = part

    run([range(end) for end in _FIRST_CHUNKS])
    run([range(start, start + 4) for start in _FIRST_CHUNKS], num_nodes=3, num_wrong=2)
    run([range(start + 2, PROMPT_LEN) for start in _FIRST_CHUNKS])
    return logits


def compare(logits: Tensor, expected: Tensor) -> None:
    """Half of the prompts must agree. A fault shows in all; a router's near-tie shows in one."""
    errors = (logits - expected).std(2) / expected.std(2)
    error = float(errors.nan_to_num(torch.inf).amax(1).median())
    if error > _TOLERANCE:
        raise ConfigError(
            f"with the paged attention, its logits are {error:.1%} off those of the unchanged "
            "module, so something besides attention looks at other tokens or counts them"
        )


def _make_ragged(spans: list[range], num_nodes: int, far: int, device: torch.device) -> Ragged:
    """Each span ends with a chain of nodes. Then comes a padding token, at the position `far`: it
    shows whether a long request changes those beside it, as one would under longrope."""

    def ints(*values: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=device)

    slots = [i * _BLOCK_SIZE + position for i, span in enumerate(spans) for position in span]
    depths = [max(0, x + 1 + num_nodes - span.stop) for span in spans for x in span]
    return Ragged(
        positions=ints(*(position for span in spans for position in span), far),
        slots=ints(*slots, -1),
        query_starts=ints(0, *accumulate(map(len, spans))),
        context_lens=ints(*(span.stop for span in spans)),
        block_starts=ints(*range(len(spans))),
        block_ids=ints(*range(len(spans))),
        ancestors=ints(*(2**depth - 1 for depth in depths), 0, dtype=torch.int64),
        parent_slots=ints(*(slot - bool(slot % _BLOCK_SIZE) for slot in slots), -1),
    )
