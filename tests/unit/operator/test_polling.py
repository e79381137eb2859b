import threading

from crail_operator.reconcile.servers import ServerPoller
from tests.waiting import until


def test_a_server_that_keeps_failing_is_reported_with_its_latest_error():
    poller, may_fail = ServerPoller(), threading.Semaphore(0)

    def refused():
        raise OSError("connection refused")

    def mismatched():
        may_fail.acquire(timeout=10)
        raise OSError("another protocol")

    assert poller.ask({"demo": refused}) == {"demo": "connection refused"}
    # After a failure the poller does not wait, so the next error comes between two rounds.
    assert poller.ask({"demo": mismatched}) == {"demo": "connection refused"}
    may_fail.release()
    until(lambda: poller.ask({"demo": mismatched}) == {"demo": "another protocol"}, timeout=5)
    may_fail.release()
