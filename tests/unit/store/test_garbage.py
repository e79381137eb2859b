"""No collection of Python's has to walk all the nodes that a NameNode has changed."""

import asyncio
import gc

import pytest

from crail.namenode import garbage
from crail.namenode.state import files
from crail.namenode.state.core import State, StoreSettings

FILES = 20_000


def write_all(state):
    for number in range(FILES):
        files.put(state, f"/files/{number}", b"x", None, None, 1000.0)


def remove_all(state):
    files.remove(state, "/files", True, 1000.0)


@pytest.mark.parametrize("change", [write_all, remove_all])
def test_young_objects_are_collected_while_as_many_are_freed_as_made(change):
    def is_young(item):
        return any(each is item for age in (0, 1) for each in gc.get_objects(age))

    async def scenario():
        collecting = asyncio.create_task(garbage.keep_collecting(state))
        await asyncio.sleep(0)
        change(state)
        made_meanwhile = []
        assert is_young(made_meanwhile)
        async with asyncio.timeout(30):
            while is_young(made_meanwhile):
                await asyncio.sleep(0.01)
        collecting.cancel()

    state = State(StoreSettings())
    state.take_lead(1000.0)
    write_all(state)
    gc.disable()
    try:
        asyncio.run(scenario())
    finally:
        gc.enable()
