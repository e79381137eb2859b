"""Gives the `ttl` of a zarr store's files to the store as a whole.

zarr reads a missing chunk as fill values, so chunks that expired one by one would go unnoticed.
The NameNode removes a zarr directory that has a `ttl` all at once.
"""

import posixpath
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from crail.client.internal import Operations, walk_to_depth
from crail.wire.containers import ZARR_MARKERS
from crail.wire.paths import join

_CHUNK_NAME = re.compile(r"c|(c\.)?[0-9]+(\.[0-9]+)*")
_METADATA_NAMES = {*ZARR_MARKERS, ".zattrs", ".zmetadata"}


async def move_ttl_to_stores(client: Operations, paths: Iterable[str], ttl: float) -> set[str]:
    """Returns those of the paths that lie in a zarr store, and so must get no `ttl` themselves."""
    above = {path: _directories_above(path) for path in paths if _has_zarr_name(path)}
    if not above:
        return set()
    directories = {each for some in above.values() for each in some}
    markers = [join(each, name) for each in directories for name in ZARR_MARKERS]
    stats = await client.stat_many(markers)
    existing = {posixpath.dirname(it) for it, stat in zip(markers, stats, strict=True) if stat}
    stores = existing | {posixpath.dirname(path) for path in above if _is_metadata(path)}
    # The outermost counts, so that a group keeps its coordinates while an array of it grows.
    tops = {path: next(filter(stores.__contains__, some), None) for path, some in above.items()}
    for top in filter(None, set(tops.values())):
        await _give_ttl(client, top, ttl, is_new=top not in existing)
    return {path for path, top in tops.items() if top}


async def _give_ttl(client: Operations, store: str, ttl: float, is_new: bool) -> None:
    if store == "/":
        raise ValueError("a zarr store with a ttl needs a directory of its own, not the root")
    (stat,) = await client.stat_many([store])
    is_unchecked = stat is not None and (is_new or stat.expires is None)
    entries = await walk_to_depth(client, store, None) if is_unchecked else []
    files = {path: each for path, each in entries if not each.is_dir}
    if lasting := next((path for path, each in files.items() if each.expires is None), None):
        raise ValueError(
            f"the zarr store {store} can expire only as a whole, and {lasting} has no ttl; "
            f"write without a ttl, or first give all of it one by `crail set --ttl`"
        )
    await client.mkdir(store, ttl=ttl)
    # A copy may write chunks before the metadata that shows what they are.
    arrays = {posixpath.dirname(path) for path in files if _is_metadata(path)} - {store}
    for path in *arrays, *filter(_has_zarr_name, files):
        await client.configure(path, ttl=None)


def _directories_above(path: str) -> list[str]:
    return [str(each) for each in reversed(PurePosixPath(path).parents)]


def _is_metadata(path: str) -> bool:
    return posixpath.basename(path) in _METADATA_NAMES


def _has_zarr_name(path: str) -> bool:
    return _is_metadata(path) or bool(_CHUNK_NAME.fullmatch(posixpath.basename(path)))
