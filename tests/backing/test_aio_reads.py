"""crail.aio in a backed directory."""

import asyncio

import crail.aio
from crail.wire import limits
from tests.data import noise


def test_reads_that_wait_for_the_bucket_hold_up_no_other_call(make_cluster, bucket):
    objects = {f"{n}": noise(20_000, n) for n in range(8)}
    bucket.put_all(objects)
    cluster = make_cluster(1)
    server = cluster.add_backing("/data", bucket.url, bucket.environment)

    async def main():
        fs = await crail.aio.connect(cluster.url, cluster.token)
        files = [await fs.open(f"/data/{name}") for name in await fs.listdir("/data")]
        server.pause()
        # These are more than may be under way, so they would fill the connection if they could.
        offsets = range(limits.TAGGED_CALLS // 4)
        cold = asyncio.gather(*(file.pread(9, at) for file in files for at in offsets))
        for n in range(20):
            await fs.put("/hot", b"%d" % n)
            assert await fs.get("/hot") == b"%d" % n
        assert len(fs._session._here().batcher.client._backlog.unanswered) < limits.TAGGED_CALLS / 2
        assert not cold.done()
        server.resume()
        assert await cold == [data[at : at + 9] for data in objects.values() for at in offsets]
        await fs.load("/data")

    asyncio.run(main())
