"""A TCP proxy that cuts connections, holds or garbles their bytes, and loses replies."""

import asyncio
import contextlib
import threading

from crail.wire.addresses import Address


class _Pair:
    def __init__(self):
        self.writers = []
        self.flowing = asyncio.Event()
        self.flowing.set()
        # How many have passed. The first two belong to the handshake, and are never lost.
        self.replies = 0

    def cut(self):
        for writer in self.writers:
            writer.transport.abort()
        self.flowing.set()


class Proxy:
    def __init__(self, target, address=("127.0.0.1", 0), record=False):
        self.target = target
        self.recorded = bytearray() if record else None
        self.replies_to_lose = 0
        self.blocks_to_garble = 0
        # While set, no new connection gets through.
        self.closed_off = False
        self._pairs = set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, *address))
        self.address = Address(*self._server.sockets[0].getsockname())
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def cut(self):
        """Resets every connection."""
        self._for_each(_Pair.cut)

    def hold(self):
        """Present connections go silent, without a word to either end, until `release`."""
        self._for_each(lambda pair: pair.flowing.clear())

    def release(self):
        """Delivers what was held, however late."""
        self._for_each(lambda pair: pair.flowing.set())

    def close(self):
        async def stop():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for pair in self._pairs:
                pair.cut()
            if tasks:
                await asyncio.wait(tasks, timeout=10)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result(60)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _for_each(self, action):
        async def apply():
            for pair in self._pairs:
                action(pair)

        asyncio.run_coroutine_threadsafe(apply(), self._loop).result(60)

    async def _serve(self, from_client, to_client):
        pair = _Pair()
        pair.writers.append(to_client)
        self._pairs.add(pair)
        with contextlib.suppress(OSError):
            if not self.closed_off:
                from_server, to_server = await asyncio.open_connection(*self.target)
                pair.writers.append(to_server)
                await asyncio.gather(
                    self._pump(pair, from_client, to_server, replies=False),
                    self._pump(pair, from_server, to_client, replies=True),
                )
        pair.cut()
        self._pairs.discard(pair)

    async def _pump(self, pair, reader, writer, replies):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 18):
                await pair.flowing.wait()
                pair.replies += replies
                if replies and pair.replies > 2 and self.replies_to_lose:
                    self.replies_to_lose -= 1
                    pair.cut()
                if not replies and len(data) > 10_000 and self.blocks_to_garble:
                    self.blocks_to_garble -= 1
                    data = data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]
                if writer.is_closing():
                    break
                if self.recorded is not None:
                    self.recorded += data
                writer.write(data)
                await writer.drain()
        await pair.flowing.wait()
        writer.close()
