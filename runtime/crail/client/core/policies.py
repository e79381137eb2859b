"""Changes the policy of a file, a directory or a whole tree, in place."""

import errno

from crail.client.core.driver import Driver
from crail.client.core.listings import Walk
from crail.client.core.requests import ask
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.errors import path_error
from crail.wire.records import Policy, PolicyField


async def configure(
    driver: Driver, path: str, given: Policy, cleared: tuple[PolicyField, ...], recursive: bool
) -> None:
    # The top comes first, so that what is made in it meanwhile has the new values.
    if not await ask(driver, path, calls.configure, (path,), given, cleared):
        raise path_error(errno.ENOENT, path)
    # A directory's ttl covers all beneath it. One for each file would take them one by one.
    given = given._replace(ttl=None)
    if not recursive or (given == Policy() and not cleared):
        return
    if not (await ask(driver, path, calls.stat, path)).is_dir:
        return
    walk, waiting = Walk(driver, path), list[str]()
    while (page := await walk.next_page()) or waiting:
        waiting += (found for found, _ in page)
        if len(waiting) >= limits.SHORT_BATCH or not page:
            batch, waiting = tuple(waiting[: limits.SHORT_BATCH]), waiting[limits.SHORT_BATCH :]
            await ask(driver, batch[0], calls.configure, batch, given, cleared)
