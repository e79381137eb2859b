"""crail.aio over RDMA."""

import asyncio

import pytest
import uvloop

import crail.aio
from tests.data import KIB, MIB, noise

SIZES = 16 * KIB + 1, 100_001, 2 * MIB + 5


@pytest.mark.parametrize(
    ("loop", "settings"),
    [(asyncio, {}), (uvloop, {"mode": "active", "max_wr": 2})],
    ids=["asyncio", "uvloop, two requests"],
)
def test_tasks_make_the_round_trip_together(cluster, configure, loop, settings):
    async def round_trip(fs, size):
        await fs.put(f"/{size}", data := noise(size))
        assert await fs.get(f"/{size}") == data
        async with await fs.open(f"/{size}") as file:
            assert await file.pread(10, size // 2) == data[size // 2 :][:10]
            assert b"".join([await file.read(300_000) for _ in range(8)]) == data

    async def main():
        async with await crail.aio.connect(cluster.url, cluster.token, "rdma", timeout=60) as fs:
            await asyncio.gather(*(round_trip(fs, size) for size in SIZES))
            assert [name for name, moved in fs.counters().items() if moved] == ["rdma"]

    configure("rdma", **settings)
    loop.run(main())


def test_the_device_writes_no_more_into_the_buffer_of_a_cancelled_read(cluster):
    async def main():
        async with await crail.aio.connect(cluster.url, cluster.token, "rdma", timeout=60) as fs:
            await fs.put("/file", data := noise(8 * MIB))
            before, buffer = fs.counters()["rdma"], bytearray(len(data))
            reading = asyncio.create_task(fs.get_into("/file", buffer))
            while fs.counters()["rdma"] == before and not reading.done():
                await asyncio.sleep(0)
            assert reading.cancel()
            await asyncio.wait([reading])
            buffer[:] = mine = b"m" * len(data)
            assert await fs.get("/file") == data
            assert buffer == mine

    asyncio.run(main())
