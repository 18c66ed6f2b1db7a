import asyncio
import gc

from specray.api import full_collections


def test_only_a_large_request_postpones_them_and_only_for_a_while(monkeypatch):
    monkeypatch.setattr(full_collections, "_PERIOD_S", 0)

    async def note():
        collections, usual = full_collections.FullCollections(), gc.get_threshold()
        collections.note_request(100_000)
        collections.note_reply(1000)
        assert gc.get_threshold() == usual
        collections.note_request(10_000_000)
        collections.note_reply(1_000_000)
        assert gc.get_threshold()[:2] == usual[:2]
        assert gc.get_threshold()[2] >= gc.get_count()[2] + 400
        await asyncio.sleep(0.01)
        assert gc.get_threshold() == usual

    asyncio.run(note())
