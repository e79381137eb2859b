"""The Lease that lets one replica act at a time."""

import contextlib
import logging
import threading
import time

from crail_operator.api.names import OPERATOR, Kind, Manifest
from crail_operator.api.objects import Ref, format_time
from crail_operator.kube.client import Kube, KubeError

DURATION = 15
_RENEW_DEADLINE = 10  # We stop acting this long after a renewal, well before another takes over.
_RETRY_PERIOD = 2

log = logging.getLogger(__name__)


class Lease:
    def __init__(self, kube: Kube, namespace: str, identity: str) -> None:
        self._kube = kube
        self._ref = Ref(Kind.Lease, namespace, OPERATOR)
        self._identity = identity
        self._held_until = 0.0
        # The Lease's version and when we first saw it, by our clock, since the holder's may differ.
        self._last_change = ("", 0.0)
        self._other_holder = ""
        self.term = 0  # Grows each time we gain the Lease, as another may have acted meanwhile.

    @property
    def held(self) -> bool:
        return time.monotonic() < self._held_until

    def keep(self, stop: threading.Event) -> None:
        """Acquires and renews the Lease until `stop` is set, and then releases it."""
        while not stop.is_set():
            try:
                self._renew()
            except KubeError as error:
                if error.status != 409:
                    log.warning("cannot renew %s: %s", self._ref, error)
            stop.wait(_RETRY_PERIOD)
        self._held_until = 0
        with contextlib.suppress(KubeError):
            lease = self._kube.get(self._ref)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                self._kube.replace(lease | {"spec": lease["spec"] | {"holderIdentity": None}})

    def _renew(self) -> None:
        began, lease = time.monotonic(), self._kube.get(self._ref)
        if lease and not self._may_acquire(lease):
            self._held_until = 0
            if self._other_holder != (holder := lease["spec"]["holderIdentity"]):
                self._other_holder = holder
                log.info("standing by: %s holds %s", holder, self._ref)
            return
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": DURATION,
            "renewTime": format_time(time.time(), "microseconds"),
        }
        if lease:
            self._kube.replace(lease | {"spec": spec})
        else:
            metadata = {"name": self._ref.name, "namespace": self._ref.namespace}
            self._kube.create(Kind.Lease.manifest(metadata, spec=spec))
        if not self.held:
            self.term += 1
            log.info("%s holds %s", self._identity, self._ref)
        self._held_until = began + _RENEW_DEADLINE

    def _may_acquire(self, lease: Manifest) -> bool:
        version = lease["metadata"]["resourceVersion"]
        if version != self._last_change[0]:
            self._last_change = version, time.monotonic()
        lapsed = time.monotonic() - self._last_change[1] > DURATION
        return lapsed or lease["spec"].get("holderIdentity") in (None, "", self._identity)
