"""The operator's calls to the Crail servers."""

import contextlib
import http.client
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

from crail.client.admin import Admin
from crail.net import sockets
from crail.rpc.channel import SocketChannel, shake_hands
from crail.wire.addresses import Address, ClusterAddress
from crail.wire.status import Status
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref
from crail_operator.manifests.servers import HTTP_PORTS, PORTS
from crail_operator.plan.cluster import current_token, serving_namenodes
from crail_operator.plan.observed import Observed

TIMEOUT = 3

Key = TypeVar("Key", bound=Hashable)
Answer = TypeVar("Answer")


class ServerPoller(Generic[Key, Answer]):
    """Asks many servers at once.

    A server that hangs delays only one round. After a failure it is asked in the background, and
    rounds wait for it again once it has answered.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(16, "poll")
        self._asked: dict[Key, Future[Answer]] = {}
        self._errors: dict[Key, str] = {}

    def ask(self, questions: Mapping[Key, Callable[[], Answer]]) -> dict[Key, Answer | str]:
        """Returns, for each key, an answer obtained during this call or else the latest error."""
        asked = {key: self._asked[key] for key in questions if key in self._asked}
        errors = {key: self._errors[key] for key in questions if key in self._errors}
        for key, late in list(asked.items()):
            if late.done():
                del asked[key]
                if error := late.exception():
                    errors[key] = str(error)
                else:
                    errors.pop(key, None)
        fresh = {key: self._threads.submit(questions[key]) for key in questions.keys() - asked}
        wait([future for key, future in fresh.items() if key not in errors], TIMEOUT + 1)

        answers: dict[Key, Answer | str] = {}
        for key, future in fresh.items():
            if not future.done():
                errors.setdefault(key, f"no answer in {TIMEOUT} s")
            elif error := future.exception():
                errors[key] = str(error)
            else:
                errors.pop(key, None)
                answers[key] = future.result()
        self._asked, self._errors = asked | fresh, errors
        return answers | errors


def admin_for(namenode: Ref, observed: Observed) -> Admin:
    hosts = [pod["status"]["podIP"] for pod in serving_namenodes(namenode, observed)]
    if not hosts:
        raise ConnectionError(f"{namenode} has no ready pod")
    url = ClusterAddress(tuple(Address(host, PORTS[Kind.NameNode]) for host in hosts)).url
    return Admin(url, current_token(namenode, observed), timeout=TIMEOUT)


def store_status(namenode: Ref, observed: Observed) -> Status:
    with admin_for(namenode, observed) as admin:
        return admin.status()


def accepts(token: str, kind: Kind, pod: Manifest) -> bool:
    """Returns True, or raises."""
    connection = sockets.connect(Address(pod["status"]["podIP"], PORTS[kind]), TIMEOUT)
    with contextlib.closing(SocketChannel(connection)) as channel:
        shake_hands(channel, token)
    return True


def unready_reason(kind: Kind, pod: Manifest) -> str:
    """Asks a running server why it is not ready, since the kubelet does not pass that on."""
    connection = http.client.HTTPConnection(pod["status"]["podIP"], HTTP_PORTS[kind], TIMEOUT)
    try:
        connection.request("GET", "/readyz")
        response = connection.getresponse()
        return "" if response.status == 200 else response.read(1024).decode(errors="replace")
    except ConnectionRefusedError:
        return ""  # It is still starting.
    finally:
        connection.close()
