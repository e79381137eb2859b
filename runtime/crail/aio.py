"""The store for asyncio: the methods of `crail.Client`, awaited.

async with await crail.aio.connect() as fs:
    await fs.put("/greeting", b"hello")
"""

from crail.client.aio.client import Client, connect
from crail.client.aio.splits import Split

__all__ = ["Client", "Split", "connect"]
