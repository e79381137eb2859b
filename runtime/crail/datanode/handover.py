"""What a DataNode in memory does between SIGTERM and its exit, since its arena may go with it."""

import logging
import time

from crail.datanode.jobs import Jobs
from crail.rpc.client import RpcClient
from crail.wire import cluster as calls
from crail.wire.errors import describe

log = logging.getLogger(__name__)

# The whole cluster may be stopping, so a NameNode that does not answer is soon given up.
TIMEOUT = 3.0
_POLL_SECONDS = 0.1
_STALL_SECONDS = 20.0


def hand_over(namenode: RpcClient, jobs: Jobs) -> None:
    """Returns once its only copies are on other members, or no more of them can be moved.

    It goes on for as long as it makes progress. Whoever sent the signal has the last word.
    """
    fewest, progress_at = None, time.monotonic()
    while time.monotonic() - progress_at < _STALL_SECONDS:
        try:
            left = namenode.call(calls.hand_over, jobs.session)
        except OSError as error:
            # It may be between two sessions, which takes only a moment.
            if fewest is None and time.monotonic() - progress_at >= TIMEOUT:
                log.warning("cannot move its only copies before it stops: %s", describe(error))
                return
        else:
            if not left:
                return
            if fewest is None:
                log.info("moving its only copies before it stops; a second signal stops it now")
            if fewest is None or left < fewest:
                fewest, progress_at = left, time.monotonic()
        time.sleep(_POLL_SECONDS)
    log.warning("stopping with %d blocks that have no other copy", fewest)
