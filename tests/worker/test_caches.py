import random

import pytest
import torch

from specray.protocol.caches import Limits, PagedCache, RecurrentCache
from specray.protocol.plans import BlockCopy
from specray.worker import caches as module
from specray.worker.staging import Staging

KV, WINDOWED, FEATURES = PagedCache(2, 3, 4), PagedCache(2, 3, 4, 8), PagedCache(1, 1, 5)
SPECS = [KV, WINDOWED, RecurrentCache(6, 2), KV, FEATURES, KV, WINDOWED]
BLOCK_SIZE, NUM_SLOTS = 4, 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("move", ["_move_on_host", "_move_on_device"])
@pytest.mark.parametrize("num_staying", [0, 5, 12])
def test_moved_slots_get_what_their_sources_held_before(monkeypatch, dtype, move, num_staying):
    monkeypatch.setattr(module, "_move_on_host", getattr(module, move))
    monkeypatch.setattr(module, "_MOVE_BYTES", 2500)  # a few parts at a time
    limits, staging = Limits(BLOCK_SIZE, 16, 1, 16), Staging(torch.device("cpu"))
    caches, generator = module.Caches(SPECS, limits, dtype, staging), random.Random(0)
    caches.allocate(dict.fromkeys(caches.groups, NUM_SLOTS // BLOCK_SIZE))
    writes = [generator.sample(range(NUM_SLOTS), 12) for _ in caches.groups]
    reads = [own[:num_staying] + generator.choices(own, k=12 - num_staying) for own in writes]
    pairs = zip(SPECS, caches.buffers, strict=True)
    paged = [(spec, x, x.normal_().clone()) for spec, x in pairs if torch.is_tensor(x)]

    caches.move_slots(torch.tensor(reads).int(), torch.tensor(writes).int())
    for spec, buffer, before in paged:
        expected, index = before.clone(), caches.groups.index(spec.group)
        for read, write in zip(reads[index], writes[index], strict=True):
            entry = before[:, read // BLOCK_SIZE, :, read % BLOCK_SIZE]
            expected[:, write // BLOCK_SIZE, :, write % BLOCK_SIZE] = entry
        assert buffer.is_contiguous()
        assert torch.equal(buffer, expected)


@pytest.mark.parametrize("move", ["_move_on_host", "_move_on_device"])
def test_only_keys_and_values_are_in_fp8_and_they_are_counted_copied_and_moved(monkeypatch, move):
    monkeypatch.setattr(module, "_move_on_host", getattr(module, move))
    limits, staging = Limits(BLOCK_SIZE, 16, 1, 16), Staging(torch.device("cpu"))
    caches = module.Caches([KV, FEATURES], limits, torch.bfloat16, staging, "fp8")
    caches.allocate({0: 2})
    kv, features = caches.buffers
    assert (kv.dtype, features.dtype) == (torch.float8_e4m3fn, torch.bfloat16)
    assert caches.count_block_bytes() == {0: (kv.nbytes + features.nbytes) // 3}

    first_block = kv.copy_(torch.randn(kv.shape)).float()[:, 0]
    caches.copy_blocks([BlockCopy(0, 0, 1)])
    caches.move_slots(torch.tensor([[3]]), torch.tensor([[BLOCK_SIZE]]))
    assert torch.equal(kv.float()[:, 1], first_block[:, :, [3, 1, 2, 3]])
