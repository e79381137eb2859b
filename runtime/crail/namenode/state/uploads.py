"""The open writes that a ttl or an eviction could overtake, and so must wait for."""

from crail.namenode.state import changes as c
from crail.namenode.state.blockpool import BlockPool
from crail.namenode.state.drafts import Drafts


class Uploads(dict[tuple[int, str], int]):
    """By lease and path: the key of one block. The write is open while the lease holds that."""

    def __init__(self, pool: BlockPool, drafts: Drafts) -> None:
        self._pool = pool
        self._drafts = drafts

    def note(self, lease: int, path: str, key: int) -> None:
        self[lease, path] = key

    def is_open(self, lease: int, path: str) -> bool:
        held, key = self._pool.leases.get(lease), self.get((lease, path))
        if held is None or key is None:
            return False
        # A draft takes the block from the lease just before the file is published.
        return held.blocks.get(key) is not None or bool(self._drafts.of_lease(lease))

    def forget_ended(self) -> None:
        still_open = {upload: key for upload, key in self.items() if self.is_open(*upload)}
        self.clear()
        self.update(still_open)

    def snapshot(self) -> list[c.UploadNoted]:
        self.forget_ended()
        return [c.UploadNoted(*upload, key) for upload, key in self.items()]
