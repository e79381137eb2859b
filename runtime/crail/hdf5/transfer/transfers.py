"""Helpers that both import and export use."""

import builtins
import contextlib
import errno
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from h5py import h5s

from crail.hdf5.iod.regions import LARGEST_TILE, Region, choose_tile
from crail.hdf5.iod.selections import Hyperslab
from crail.hdf5.iod.view import quoted
from crail.wire.errors import describe

# How much CPU time libhdf5 may take for one step, unless the caller says otherwise.
STALL_SECONDS = 30.0


@dataclass
class Progress:
    """The objects, and the bytes of values, that have been copied, and the object under way.

    `file_bytes` is about how much of the HDF5 file has been read or written.
    """

    report: Callable[["Progress"], None] = lambda progress: None
    objects: int = 0
    bytes: int = 0
    file_bytes: int = 0
    path: builtins.bytes = b"/"

    @contextlib.contextmanager
    def at(self, source: str, path: builtins.bytes) -> Iterator[None]:
        """Adds the file's name and the object's path to any error that is raised inside it."""
        self.path = path
        self.show()
        with _errors_naming(source, path):
            yield

    def show(self) -> None:
        self.report(self)


@contextlib.contextmanager
def _errors_naming(source: str, path: bytes) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise OSError(errno.ENOMEM, f"object {quoted(path)}: out of memory", source) from None
    except Exception as error:  # h5py raises nearly every kind for a damaged file.
        cause = error.args[0] if isinstance(error, KeyError) and error.args else describe(error)
        where = f"object {quoted(path)}: {cause}"
        if isinstance(error, TimeoutError | ConnectionError) and not error.errno:
            raise type(error)(f"{source}: {where}") from None
        if isinstance(error, OSError):
            raise (
                OSError(error.errno, where, source)
                if error.errno
                else OSError(f"{source}: {where}")
            ) from None
        kind = NotImplementedError if isinstance(error, NotImplementedError) else ValueError
        raise kind(f"{source}: {where}") from None


def box_spaces(dataset: Any, box: Region) -> tuple[Any, Any]:
    """Returns the dataspaces, in memory and in the file, with which a box is read or written."""
    in_file = dataset.get_space()
    if box.shape:
        in_file.select_hyperslab(box.start, box.shape)
    return h5s.create_simple(box.shape), in_file


def portions(box: Region, weight: int) -> list[Region]:
    """Splits a box of variable-length values, of about `weight` bytes in all, to bound memory."""
    if weight <= LARGEST_TILE:
        return [box]
    step = choose_tile(box.shape, box.shape, None, -(-weight // math.prod(box.shape)))
    return [part.bounds() for _, part in Hyperslab.of(box).by_tile(step)]
