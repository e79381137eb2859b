"""Waits for write-back. While uploads move on, that is progress."""

from crail.client.core.driver import Driver
from crail.client.core.requests import ask
from crail.wire import backing as calls
from crail.wire.backing import Keep


async def persist(driver: Driver, path: str, keep: Keep | None) -> None:
    if keep not in (None, "store", "bucket"):
        raise ValueError(f"keep must be 'store' or 'bucket', not {keep!r}")
    while (mark := await ask(driver, path, calls.begin_persist, path, keep)) is None:
        pass
    await ask(driver, path, calls.persisted, path, mark)
