"""Restarts, failovers, lost replies, new tokens and encryption."""

import asyncio
import contextlib
import errno
import os
import shutil
import time

import pytest
import uvloop

import crail.aio
from crail.net import sockets
from crail.rpc.channel import SocketChannel, shake_hands
from tests.data import MIB, noise, raises_errno
from tests.faults.proxy import Proxy
from tests.hosts import two_hosts
from tests.lab.rigs import unavailable
from tests.process.namenodes import ClusterWithFile
from tests.waiting import until


class Counters:
    """Tasks whose updates fail, or leave a trace, if one of them takes effect twice."""

    def __init__(self, fs, tasks=24):
        self.rounds, self._fs, self._is_stopped = [0] * tasks, fs, False
        self._working = asyncio.gather(*map(self._count, range(tasks)))

    async def go_on(self):
        """Waits until each task has made two more rounds."""
        before = self.rounds.copy()
        async with asyncio.timeout(60):
            while any(now < then + 2 for now, then in zip(self.rounds, before, strict=True)):
                done, _ = await asyncio.wait([self._working], timeout=0.01)
                assert not done, self._working.result()

    async def check(self):
        self._is_stopped = True
        await self._working
        logs = await self._fs.get_many(f"/{task}/log" for task in range(len(self.rounds)))
        assert logs == [b"x" * rounds for rounds in self.rounds]

    async def _count(self, task):
        while not self._is_stopped:
            await self._fs.put(f"/{task}/new", b"", replaces=0)
            await self._fs.rename(f"/{task}/new", f"/{task}/old")
            async with await self._fs.open(f"/{task}/log", "ab") as log:
                await log.write(b"x")
            self.rounds[task] += 1


async def test_updates_take_effect_once_through_lost_replies_and_a_restart(make_cluster):
    cluster = make_cluster(0)
    with await asyncio.to_thread(Proxy, cluster.namenode.address) as proxy:
        counters = Counters(await crail.aio.connect(proxy.address.url, cluster.token))
        for _ in range(10):
            await counters.go_on()
            proxy.replies_to_lose = 1
        await asyncio.to_thread(cluster.namenode.restart)
        await counters.go_on()
        await counters.check()


async def test_a_batch_whose_reply_is_lost_gets_its_first_answer_after_a_restart(make_cluster):
    cluster = make_cluster(0)
    with await asyncio.to_thread(Proxy, cluster.namenode.address) as proxy:
        fs, paths = await crail.aio.connect(proxy.address.url, cluster.token), ["/a", "/b", "/c"]
        proxy.replies_to_lose, proxy.closed_off = 1, True
        putting = asyncio.gather(*(fs.put(path, b"", replaces=0) for path in paths))
        await asyncio.to_thread(until, lambda: not proxy.replies_to_lose)
        await asyncio.to_thread(cluster.namenode.restart)
        proxy.closed_off = False
        assert await putting == [stat.id for stat in await fs.stat_many(paths)]


async def test_calls_follow_the_lead_and_the_token(monkeypatch):
    with ClusterWithFile(1) as cluster:
        cluster.wait_for_roles(a="leader", b="standby")
        monkeypatch.setenv("CRAIL_TOKEN_FILE", str(cluster.file))
        # One address is enough, and this time-out would never end a wait by itself.
        fs = await crail.aio.connect(cluster.namenode.address.url, transport="tcp", timeout=600)
        counters, data = Counters(fs), noise(3 * MIB)
        async with await fs.open("/stream", "wb") as file:
            await file.write(data)
            await counters.go_on()
            await asyncio.to_thread(cluster.wait_for_roles, a="leader", b="standby")
            cluster.namenode.pause()
            await counters.go_on()
            cluster.namenode.kill()
            with contextlib.closing(sockets.connect(cluster.namenodes[1].address, 60)) as old:
                shake_hands(SocketChannel(old), cluster.token)
                cluster.write("a-token-that-is-quite-new", "grace=0")
                await asyncio.to_thread(until, old.has_ended)
            await counters.go_on()
            await file.write(data)
        await counters.check()
        assert await fs.get("/stream") == data * 2


async def test_each_call_times_out_by_its_own_name_and_the_client_recovers(make_cluster):
    cluster = make_cluster(0)
    fs = await crail.aio.connect(cluster.url, cluster.token, timeout=0.5)
    cluster.namenode.pause()
    calls = fs.get("/a"), fs.get("/b"), fs.put("/c", b""), fs.stat("/d")
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [(type(it), it.filename) for it in errors] == [(TimeoutError, f"/{n}") for n in "abcd"]
    cluster.namenode.resume()
    await fs.put("/e", b"")
    cluster.namenode.kill()
    waiting = asyncio.create_task(fs.get("/e"))
    with raises_errno(errno.ECONNREFUSED, "check its address"):
        await crail.aio.connect(cluster.url, cluster.token, timeout=0.1)
    await fs.close()
    with pytest.raises((ValueError, TimeoutError), match=r"closed|no answer"):
        await waiting


async def test_a_call_that_is_made_during_an_outage_has_its_whole_time_out(make_cluster):
    async def seconds_until_it_fails(delay):
        await asyncio.sleep(delay)
        began = time.monotonic()
        with pytest.raises(TimeoutError):
            await fs.get("/f")
        return time.monotonic() - began

    cluster = make_cluster(0)
    fs = await crail.aio.connect(cluster.url, cluster.token, timeout=1)
    cluster.namenode.kill()
    assert min(await asyncio.gather(*map(seconds_until_it_fails, [0, 0.2, 0.4, 0.9]))) > 0.99


async def test_transfers_go_round_a_datanode_that_freezes(make_cluster):
    cluster, data = make_cluster(2, block_size="64Ki", dead_time=600), noise(200_000)
    fs = await crail.aio.connect(cluster.url, cluster.token, "tcp", timeout=8)
    await fs.put("/old", data, replication=2)
    cluster.datanodes[0].pause()
    # These are more than have a turn at once, and must not each wait for a time-out in turn.
    gets = asyncio.gather(*(fs.get("/old") for _ in range(200)))
    await fs.put("/new", data, replication=1)
    assert await gets == [data] * 200
    assert await fs.get("/new") == data
    cluster.datanodes[0].resume()


async def test_a_file_that_goes_idle_gives_its_connections_up_and_goes_on(cluster, home):
    fs, data = await crail.aio.connect(cluster.url, cluster.token, "tcp"), noise(MIB)
    async with await fs.open(f"{home}/f", "wb") as file:
        await file.write(data)
        held = fs._session.datanodes.turns._held_by_task
        assert held
        await asyncio.to_thread(until, lambda: not held)
        await file.write(data)
    assert await fs.get(f"{home}/f") == data * 2


def test_all_that_goes_between_two_hosts_is_encrypted(make_cluster):
    if os.geteuid() or not shutil.which("ip"):
        unavailable("two hosts are made of network namespaces, which needs root and iproute2")
    files = {f"/{n}": b"secret" * (2000 if n % 20 else 500_000) for n in range(200)}

    async def main():
        async with await crail.aio.connect(proxy.address.url, cluster.token, "tcp") as fs:
            await asyncio.gather(*(fs.put(path, data) for path, data in files.items()))
            assert await asyncio.gather(*map(fs.get, files)) == list(files.values())
            assert await fs.get_many(files) == list(files.values())

    with two_hosts() as (server, client):
        with server.entered():
            cluster = make_cluster(1, host=server.ip)
            proxy = Proxy(cluster.namenode.address, (server.ip, 0), record=True)
        with proxy, client.entered():
            uvloop.run(main())
    assert len(proxy.recorded) > 6 * MIB
    assert b"secret" not in proxy.recorded
