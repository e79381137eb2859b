"""Appends to files, and then merges the short blocks that the NameNode points out."""

from crail.client.core.driver import Driver
from crail.client.core.reading import read_bytes
from crail.client.core.requests import ask
from crail.client.core.upload import Upload
from crail.client.core.version import FileVersion
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.records import Condition, Merge, Policy
from crail.wire.signals import ignoring

# As an append's blocks do, a merged one follows the file's own policy.
_APPEND = Condition(append=True)


async def append(
    driver: Driver, path: str, data: memoryview, policy: Policy | None, condition: Condition
) -> None:
    if len(data) <= limits.SMALL_VALUE:
        value = data.tobytes()
        is_kept, merge = await ask(driver, path, calls.append, path, value, policy, condition)
        if merge:
            await _merge(driver, path, merge)
        if is_kept:
            return
    await Upload(driver, await driver.block_size(), path, policy, condition).publish(data)
    await merge_if_due(driver, path, len(data))


async def merge_if_due(driver: Driver, path: str, added: int) -> None:
    """Follows an append of blocks."""
    with ignoring(OSError):
        if merge := await ask(driver, path, calls.plan_merge, path, added):
            await _merge(driver, path, merge)


async def _merge(driver: Driver, path: str, merge: Merge) -> None:
    """A failure is not reported. The append has landed, and an error would have it made twice."""
    with ignoring(OSError):
        opened = await ask(driver, path, calls.reopen, path, merge.inode, merge.start)
        data = await read_bytes(FileVersion(driver, path, opened), merge.start, merge.size)
        upload = Upload(driver, max(merge.size, await driver.block_size()), path, None, _APPEND)
        await upload.commit(
            memoryview(data),
            lambda sent: ask(driver, path, calls.merge_blocks, upload.lease, path, merge, sent[0]),
        )
