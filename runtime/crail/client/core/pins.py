"""Pins backed files in the store, and frees them again."""

import errno

from crail.client.core import fetching
from crail.client.core.driver import Driver
from crail.client.core.listings import Walk
from crail.client.core.requests import ask
from crail.wire import backing, limits
from crail.wire import namenode as calls


async def load_pinned(driver: Driver, path: str) -> None:
    """The pin comes first, or the start of a load could be evicted before its end."""
    new = await ask(driver, path, backing.pin, path)
    try:
        await fetching.load(driver, path)
    except OSError as error:
        # A pin on more than fits would leave the store full for good.
        if error.errno == errno.ENOSPC:
            for each in new:
                await ask(driver, each, backing.take_pin_back, each)
        raise


async def free(driver: Driver, path: str) -> None:
    for top in await ask(driver, path, backing.unpin, path):
        if not (await ask(driver, top, calls.stat, top)).is_dir:
            await _free_files(driver, [top])
            continue
        walk = Walk(driver, top, None)
        while page := await walk.next_page():
            await _free_files(driver, [each for each, stat in page if not stat.is_dir])


async def _free_files(driver: Driver, paths: list[str]) -> None:
    while paths:
        del paths[: await ask(driver, paths[0], backing.free, tuple(paths[: limits.SHORT_BATCH]))]
