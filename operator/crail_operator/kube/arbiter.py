"""The NameNodes' arbiter on Kubernetes. It runs in their process, as a plug-in.

The record is an annotation of a Lease, and the resource version makes each swap conditional. The
Lease never expires and is never renewed: the members fence each other, so they need the API server
only when one of them comes or goes.
"""

from http import HTTPStatus

from crail.wire.leadership import Record
from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, annotation, dig
from crail_operator.kube.client import Kube, KubeError

_TIMEOUT = (1, 2)  # To connect, and to read.


class LeaseArbiter:
    """`place` is the `namespace/name` of both the Lease and the Service."""

    # After a hand-over, kube-proxy may send new connections to the old leader for this long.
    linger_seconds = 2.0

    def __init__(self, place: str) -> None:
        namespace, _, name = place.partition("/")
        self._lease = Ref(Kind.Lease, namespace, name)
        self._service = Ref(Kind.Service, namespace, name)
        self._kube = Kube(_TIMEOUT)
        self._last_read: Manifest | None = None

    def read(self) -> tuple[str | None, str]:
        lease = self._last_read = self._get(self._lease)
        return annotation(lease, names.RECORD) or None, lease["metadata"]["resourceVersion"]

    def swap(self, version: str, text: str) -> str | None:
        # The API server would take an empty version for no condition at all.
        if not version or self._last_read is None:
            return None
        record = Record.from_json(text)
        leader = record.member(record.leader).name if record.leader else None
        changes = {
            "metadata": {"resourceVersion": version, "annotations": {names.RECORD: text}},
            "spec": {"holderIdentity": leader},  # Only for `kubectl get leases`.
        }
        try:
            return str(self._kube.patch(self._last_read, changes)["metadata"]["resourceVersion"])
        except KubeError as error:
            if error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                return None
            raise

    def announce(self, name: str) -> None:
        """Points the Service at a pod. Left to itself, it would keep a dead node's for a minute."""
        service, ordinal = self._get(self._service), name.rpartition("-")[2]
        if dig(service, "spec", "selector", names.ORDINAL) != ordinal:
            self._kube.patch(service, {"spec": {"selector": {names.ORDINAL: ordinal}}})

    def _get(self, ref: Ref) -> Manifest:
        if (found := self._kube.get(ref)) is None:
            raise KubeError(f"{ref} is missing; the operator makes it again", HTTPStatus.NOT_FOUND)
        return found
