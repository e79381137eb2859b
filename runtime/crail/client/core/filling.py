"""How a backing server stores what it has fetched: the ranges of many files, as one upload."""

from collections.abc import Awaitable, Iterator, Sequence

from crail.client.core.driver import Driver
from crail.client.core.requests import ask
from crail.client.core.upload import Upload
from crail.wire import backing as calls
from crail.wire import limits
from crail.wire.backing import FetchJob
from crail.wire.blocks import Block, WrittenBlock
from crail.wire.records import Allocation

Fetched = tuple[FetchJob, memoryview]


async def fill(driver: Driver, path: str, session: int, fetched: Sequence[Fetched]) -> None:
    """Ends these jobs. Together they may have `limits.PAGE_OF_BLOCKS` blocks."""
    block_size = await driver.block_size()
    blocks = [(job.id, block) for job, data in fetched for block in _cut(job, data, block_size)]
    upload = _FillUpload(driver, block_size, path, session, blocks)
    jobs = tuple(job.id for job, _ in fetched)

    def fill_in(written: list[WrittenBlock]) -> Awaitable[None]:
        return ask(driver, path, calls.fill, session, upload.lease, jobs, tuple(written))

    await upload.commit(memoryview(b""), fill_in)


def _cut(job: FetchJob, data: memoryview, block_size: int) -> Iterator[memoryview]:
    """At the file's multiples of the block size, so that the next fetch meets no odd edge."""
    for start in range(-(job.offset % block_size), len(data), block_size):
        yield data[max(0, start) : start + block_size]


class _FillUpload(Upload):
    """Its blocks are of any sizes, and are granted many at a time."""

    def __init__(
        self,
        driver: Driver,
        block_size: int,
        path: str,
        session: int,
        blocks: list[tuple[int, memoryview]],
    ) -> None:
        super().__init__(driver, block_size, path, None, None)
        self._session = session
        self._wanted = [(job, len(data)) for job, data in blocks]
        self._unsent += (data for _, data in blocks)

    async def _next_block(self, size: int) -> Block:
        return self._spares.popleft() if self._spares else await super()._next_block(size)

    async def _ask_for_blocks(self, size: int) -> Allocation:
        wanted = tuple(self._wanted[-len(self._unsent) :][: limits.SHORT_BATCH])
        arguments = self._session, self.lease, wanted, tuple(self._avoid)[: limits.BATCH]
        return await ask(self._driver, self.path, calls.allocate_fetched, *arguments)
