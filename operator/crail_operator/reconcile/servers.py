"""Questions and orders for the servers themselves."""

import http.client
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

from crail.client.admin import Admin
from crail.wire.records import Status
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref
from crail_operator.manifests.servers import HTTP_PORTS, PORTS
from crail_operator.plan.companions import current_token
from crail_operator.plan.members import namenode_pod
from crail_operator.plan.observed import Observed

TIMEOUT = 3

Key = TypeVar("Key", bound=Hashable)
Answer = TypeVar("Answer")


class Poll(Generic[Key, Answer]):
    """Asks many servers at once. One that hangs delays one round, and is then not waited for."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(16, "poll")
        self._asked: dict[Key, Future[Answer]] = {}
        self._errors: dict[Key, str] = {}

    def ask(self, questions: Mapping[Key, Callable[[], Answer]]) -> dict[Key, Answer | str]:
        """Each answer is of this moment. In place of one that is missing stands the error."""
        asked = {key: self._asked[key] for key in questions if key in self._asked}
        errors = {key: self._errors[key] for key in questions if key in self._errors}
        for key, late in list(asked.items()):
            if late.done():
                del asked[key]
                if not late.exception():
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


def admin_for(namenode: Ref, seen: Observed) -> Admin:
    pod = namenode_pod(namenode, seen)
    if pod is None:
        raise ConnectionError(f"{namenode} has no pod")
    host = pod["status"]["podIP"]
    url = f"crail://{f'[{host}]' if ':' in host else host}:{PORTS[Kind.NameNode]}"
    return Admin(url, current_token(namenode, seen), timeout=TIMEOUT)


def store_status(namenode: Ref, seen: Observed) -> Status:
    with admin_for(namenode, seen) as admin:
        return admin.status()


def excuse(kind: Kind, pod: Manifest) -> str:
    """Why a running server says that it is not ready; the kubelet does not pass that on."""
    connection = http.client.HTTPConnection(pod["status"]["podIP"], HTTP_PORTS[kind], TIMEOUT)
    try:
        connection.request("GET", "/readyz")
        response = connection.getresponse()
        return "" if response.status == 200 else response.read(1024).decode(errors="replace")
    except ConnectionRefusedError:
        return ""  # It is still starting.
    finally:
        connection.close()
