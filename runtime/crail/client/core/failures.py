"""The errors with which an operation gives up."""

import errno

from crail.wire.errors import describe, path_error
from crail.wire.records import Peer

_OUT_OF_REACH = (
    "it is up, so it may be out of this machine's reach: clients need a route to every DataNode, "
    "which a port-forward does not give; run in a pod, for instance by `kubectl exec`"
)


def describe_failure(peer: Peer, error: Exception | None) -> str:
    """Why a DataNode did not serve. Without an `error`, it answered with the wrong bytes."""
    cause = "its copy is damaged" if error is None else describe(error)
    has_own_remedy = isinstance(error, PermissionError) or "RDMA" in cause
    unreached = peer.online and isinstance(error, OSError) and not has_own_remedy
    hint = f" ({_OUT_OF_REACH})" if unreached else ""
    return f"DataNode {peer.id} at {peer.contact.address}: {cause}{hint}"


def timed_out(path: str, timeout: float, cause: str) -> OSError:
    return path_error(errno.ETIMEDOUT, path, f"no progress for {timeout:g} s: {cause}")
