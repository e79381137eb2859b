"""Loads one version of a distributed checkpoint, into any sharding."""

import dataclasses
import errno
import io
import math
import operator
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.storage import StorageReader

from crail.client.internal import HeldVersion, hold_version, read_versions, writable_bytes
from crail.integrations.pytorch import layout
from crail.wire.errors import path_error
from crail.wire.paths import join

# Reads are made together up to this many bytes, which bounds the memory for those that need any.
_BYTES_AT_ONCE = 128 << 20


class _Read(NamedTuple):
    file: HeldVersion
    offset: int
    into: memoryview
    then: Callable[[], object]


class CheckpointReader(layout.CheckpointLocation, StorageReader):  # type: ignore[misc]
    """The `storage_reader` for `torch.distributed.checkpoint.load`.

    A load gets one version of the checkpoint in all ranks, even if a save replaces it meanwhile.
    If that happens just as it begins, it raises ESTALE and has changed nothing.
    """

    def read_metadata(self) -> Any:
        try:
            with self._client.open(join(self.checkpoint_id, layout.METADATA)) as file:
                self._version = file.id
                return pickle.loads(file.read())
        except (FileNotFoundError, NotADirectoryError):
            raise path_error(errno.ENOENT, self.checkpoint_id, "no checkpoint is here") from None

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool) -> None:
        self._metadata = metadata

    def prepare_local_plan(self, plan: Any) -> Any:
        fs, places = self._client, self._metadata.storage_data
        names = {places[item.storage_index].relative_path for item in plan.items}
        try:
            files = {name: hold_version(fs, join(self.checkpoint_id, name)) for name in names}
        finally:
            # A save replaces all files at once, so these are of one version if this is unchanged.
            (stat,) = fs.stat_many([join(self.checkpoint_id, layout.METADATA)])
            if stat is None or stat.id != self._version:
                raise self._replaced()
        self._files = files
        return dataclasses.replace(plan, storage_data=self._version)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise self._replaced()
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        reads, size = list[_Read](), 0
        try:
            for item in plan.items:
                reads.append(self._plan_read(item, planner))
                if (size := size + len(reads[-1].into)) >= _BYTES_AT_ONCE:
                    self._read(reads)
                    reads, size = [], 0
            self._read(reads)
        finally:
            while self._files:
                self._files.popitem()[1].release()
        return layout.finished(None)

    def _read(self, reads: list[_Read]) -> None:
        read_versions(self._client, [(read.file, read.offset, read.into) for read in reads])
        for read in reads:
            read.then()

    def _plan_read(self, item: Any, planner: Any) -> _Read:
        place = self._metadata.storage_data[item.storage_index]
        file = self._files[place.relative_path]
        if place.offset + place.length > file.size:
            raise path_error(errno.EIO, file.path, "it is shorter than the .metadata says")
        if getattr(place, "transform_descriptors", None):
            remedy = "load it with torch's own reader, by checkpoint_id='crail:///path'"
            raise ValueError(f"{self.checkpoint_id} was saved with extensions; {remedy}")
        if (plain := getattr(place, layout.PLAIN, None)) and _lies_within(item, plain[-1]):
            return self._plan_plain_read(item, planner, file, *plain)
        saved = io.BytesIO(bytes(place.length))

        def load() -> None:
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, saved)
            else:
                tensor = torch.load(saved, map_location="cpu", weights_only=True)
                for dimension, at in enumerate(item.storage_offsets):
                    tensor = tensor.narrow(dimension, at, item.lengths[dimension])
                _fill(planner, item, planner.resolve_tensor(item).detach(), tensor)

        return _Read(file, place.offset, saved.getbuffer(), load)

    def _plan_plain_read(
        self, item: Any, planner: Any, file: HeldVersion, start: int, dtype: Any, shape: Any
    ) -> _Read:
        """Reads from the first element that is wanted to the last, in place if that is possible."""
        strides = [math.prod(shape[dimension + 1 :]) for dimension in range(len(shape))]
        first = sum(at * stride for at, stride in zip(item.storage_offsets, strides, strict=True))
        ends = ((length - 1) * it for length, it in zip(item.lengths, strides, strict=True))
        count = 1 + sum(ends) if all(item.lengths) else 0
        offset, target = start + first * dtype.itemsize, planner.resolve_tensor(item).detach()
        if count == math.prod(item.lengths) and _takes_bytes(target, dtype, item.lengths):
            into = writable_bytes(target)
            return _Read(file, offset, into, lambda: planner.commit_tensor(item, target))
        room = torch.empty(count, dtype=dtype, device="cpu")
        into, wanted = writable_bytes(room), room.as_strided(item.lengths, strides)
        return _Read(file, offset, into, lambda: _fill(planner, item, target, wanted))

    def _replaced(self) -> OSError:
        cause = "the checkpoint was replaced just as the load began, and nothing has been loaded"
        return path_error(errno.ESTALE, self.checkpoint_id, f"{cause}; load it again")


def _lies_within(item: Any, shape: Any) -> bool:
    ends = list(map(operator.add, item.storage_offsets, item.lengths))
    return len(ends) == len(shape) and all(map(operator.le, ends, shape))


def _takes_bytes(target: Any, dtype: Any, shape: Any) -> bool:
    is_alike = target.dtype == dtype and target.shape == shape and target.is_cpu
    is_view = target.is_conj() or target.is_neg()
    return bool(is_alike and layout.is_plain(target) and target.is_contiguous() and not is_view)


def _fill(planner: Any, item: Any, target: Any, values: Any) -> None:
    if target.shape != values.shape:
        name = item.storage_index.fqn
        raise ValueError(f"{name} was saved as {values.shape}, which does not fit {target.shape}")
    target.copy_(values)
    planner.commit_tensor(item, target)
