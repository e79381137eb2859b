"""How a checkpoint lies in the store, which is just as PyTorch's own writer lays it on a disk.

A directory has the pickled `.metadata`, and files of each rank with what `torch.save` makes of
each value. So a copy on a disk loads without Crail. For a plain tensor that is a zip archive around
its bytes. We let torch make the archive without them, so that they can move without a copy.
"""

import functools
import io
import os
from typing import Any

import torch

from crail.client.blocking.client import Client
from crail.client.internal import default_client, readable_bytes
from crail.integrations.urls import require_cluster, split_url
from crail.wire.paths import PathLike, normalize

METADATA = ".metadata"
SHARD_SUFFIX = ".distcp"
# We add this attribute to torch's note of a plain tensor's place: where its bytes begin, its dtype
# and its shape. The metadata has only those that were planned, and a planner may store others.
PLAIN = "crail_plain"


def shard_names(rank: int) -> list[str]:
    return [f"__{rank}_{number}{SHARD_SUFFIX}" for number in range(2)]


class CheckpointLocation:
    """What the writer and the reader share: a checkpoint's path, or its crail:// URL."""

    def __init__(self, path: PathLike, *, client: Client | None = None) -> None:
        self._given_client = client
        self.reset(path)

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        if checkpoint_id is None:
            return
        url, path = split_url(text := os.fspath(checkpoint_id))
        self.checkpoint_id = normalize(path)
        if self._given_client is not None:
            require_cluster(text, self._given_client.url)
        self._client = self._given_client or default_client(url)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        try:
            normalize(split_url(os.fspath(checkpoint_id))[1])
        except (OSError, TypeError, ValueError):
            return False
        return True


def is_plain(tensor: Any) -> bool:
    """Whether its dtype, shape and elements are all there is to it."""
    is_special = tensor.is_quantized or tensor.is_nested or tensor.layout is not torch.strided
    return type(tensor) is torch.Tensor and not is_special


def stored_parts(value: Any) -> tuple[list[memoryview], tuple[Any, Any] | None]:
    """The bytes to store, and a plain tensor's dtype and shape. Its bytes are the second part."""
    if isinstance(value, io.BytesIO):
        return [memoryview(value.getvalue())], None
    tensor = value.detach().cpu()
    if is_plain(tensor) and tensor.numel():
        before, after = _archive_around(*(form := (tensor.dtype, tuple(tensor.shape))))
        return [memoryview(before), readable_bytes(tensor), memoryview(after)], form
    # Without the clone, a view would take the whole of its storage along.
    torch.save(tensor.clone(), saved := io.BytesIO())
    return [memoryview(saved.getvalue())], None


def finished(result: Any) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return future


class _FileWithGap:
    def __init__(self) -> None:
        self.parts = [bytearray()]

    def write(self, data: memoryview) -> int:
        self.parts[-1] += data
        return len(data)

    def seek(self, offset: int, whence: int) -> None:
        self.parts.append(bytearray())

    def flush(self) -> None:
        pass


@functools.lru_cache(maxsize=1024)
def _archive_around(dtype: Any, shape: Any) -> tuple[bytes, bytes]:
    """It lacks the CRC of the tensor's bytes, which torch does not check. The store checks them."""
    with torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=dtype, device="cpu"), file := _FileWithGap())
    before, after = file.parts
    return bytes(before), bytes(after)
