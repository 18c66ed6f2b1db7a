import asyncio
from types import SimpleNamespace

from specray.serve.watch import first_of, until_stalled


def verdict(next_awaited):
    async def watch():
        channel = SimpleNamespace(awaited=next_awaited(0))

        async def work():
            for tick in range(200):
                channel.awaited = next_awaited(tick)
                await asyncio.sleep(0.001)

        return await first_of({"hung": until_stalled(channel, 0.04, 0), "well": work()})

    return asyncio.run(watch())


def test_one_endless_step_is_a_hang_but_idleness_and_many_steps_are_not():
    assert verdict(lambda tick: 7) == "hung"
    assert verdict(lambda tick: None) == "well"
    assert verdict(lambda tick: tick) == "well"
