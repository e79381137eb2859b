"""A shared store at the speed of memory and RDMA.

import crail

with crail.LocalCluster(datanodes=2, capacity="256Mi") as cluster:
    fs = cluster.connect()
    fs.put("/greeting", b"hello")
"""

import importlib
from typing import TYPE_CHECKING, Any

from crail.net import forks as _forks

if TYPE_CHECKING:
    from crail.client.blocking.client import Client, connect
    from crail.client.blocking.splits import Split
    from crail.client.core.locations import BlockLocation
    from crail.local.cluster import LocalCluster
    from crail.wire.records import Stat, Usage

__all__ = ["BlockLocation", "Client", "LocalCluster", "Split", "Stat", "Usage", "connect"]

# Each name is imported on first use, so that a server or `crail --help` does not load the client.
_MODULES = {
    "BlockLocation": "crail.client.core.locations",
    "Client": "crail.client.blocking.client",
    "LocalCluster": "crail.local.cluster",
    "Split": "crail.client.blocking.splits",
    "Stat": "crail.wire.records",
    "Usage": "crail.wire.records",
    "connect": "crail.client.blocking.client",
}
_SUBMODULES = ("aio", "torch")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        with _forks.postponed():
            return importlib.import_module(f"crail.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'crail' has no attribute {name!r}")
    with _forks.postponed():
        value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
