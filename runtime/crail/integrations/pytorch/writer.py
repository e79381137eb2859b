"""Saves a distributed checkpoint, whole or not at all."""

import dataclasses
import errno
import pickle
import posixpath
from typing import Any

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

from crail.integrations.pytorch import layout, staging
from crail.integrations.pytorch.shards import Shard, write_shards
from crail.wire.paths import join


class CheckpointWriter(layout.CheckpointLocation, StorageWriter):  # type: ignore[misc]
    """The `storage_writer` for `torch.distributed.checkpoint.save` and `async_save`.

    The checkpoint at `path` is replaced at once, when all ranks have written. All that a save
    needs travels in its plans and results, so one writer serves any number of saves.
    """

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("the ranks must agree that a save is whole; leave use_collectives on")

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        name = staging.begin(self._client, self.checkpoint_id, len(plans))
        return [dataclasses.replace(plan, storage_data=(name, n)) for n, plan in enumerate(plans)]

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Its first result is a receipt, with the sizes of this rank's files by their paths."""
        fs, (name, rank) = self._client, plan.storage_data
        directory = staging.find(fs, self.checkpoint_id, name)
        values = ((it.index, layout.stored_parts(planner.resolve_data(it))) for it in plan.items)
        try:
            first, second = (self._shard(directory, name) for name in layout.shard_names(rank))
            write_shards(first, second, values)
            if not second.results:
                fs.remove(second.path)
        except BaseException as error:
            raise self._failure(directory, error) from error.__cause__
        sizes = {it.path: it.size for it in (first, second) if it is first or it.results}
        receipt = WriteResult(MetadataIndex(""), 0, sizes)
        return layout.finished([receipt, *first.results, *second.results])

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        fs = self._client
        sizes = dict(file for receipt, *_ in results for file in receipt.storage_data.items())
        directory = posixpath.dirname(next(iter(sizes)))
        metadata.version = getattr(filesystem, "CURRENT_DCP_VERSION", None)
        metadata.storage_data = {it.index: it.storage_data for _, *rest in results for it in rest}
        metadata.storage_meta = StorageMeta(self.checkpoint_id, posixpath.basename(directory))
        try:
            fs.put(join(directory, layout.METADATA), pickle.dumps(metadata))
            staging.copy_other_files(fs, self.checkpoint_id, directory)
            # The writes above would have made the directory anew, if it had been removed.
            found = {join(directory, name): stat.size for name, stat in fs.scandir(directory)}
            if not sizes.items() <= found.items():
                raise staging.cancelled(self.checkpoint_id)
            staging.commit(fs, self.checkpoint_id, directory)
        except BaseException as error:
            raise self._failure(directory, error) from error.__cause__

    def _shard(self, directory: str, name: str) -> Shard:
        (empty,) = self._client.stat_many([join(directory, name)])
        if empty is None or empty.size:
            raise staging.cancelled(self.checkpoint_id)
        return Shard(self._client, directory, name, empty.id)

    def _failure(self, directory: str, error: BaseException) -> BaseException:
        """Removes what has been saved, and returns the error in terms of the checkpoint."""
        staging.discard(self._client, directory, error)
        if not isinstance(error, OSError) or not str(error.filename).startswith(directory):
            return error
        if error.errno in (errno.ESTALE, errno.ENOENT):
            return staging.cancelled(self.checkpoint_id)
        error.filename = self.checkpoint_id
        if error.errno == errno.ENOSPC:
            error.add_note("Any earlier checkpoint is untouched. A save needs room for both.")
        return error
