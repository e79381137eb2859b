"""What a client is told by its arguments, the environment and a running `crail local`."""

import contextlib
import errno
import fcntl
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from crail.endpoints.group import TRANSPORTS
from crail.wire import limits
from crail.wire.addresses import Address, parse_url
from crail.wire.handshake import clean_token


class Settings(NamedTuple):
    address: Address
    token: str
    transport: str
    location: str | None
    timeout: float

    def __repr__(self) -> str:
        return f"Settings({self.address.url!r}, transport={self.transport!r})"


def resolve(
    url: str | None, token: str | None, transport: str | None, location: str | None, timeout: float
) -> Settings:
    url = url or _variable("CRAIL_URL")
    if url is None:
        local = _running_local_cluster()
        if local is None:
            raise ValueError("no cluster is named: set CRAIL_URL, or start one with `crail local`")
        url, token = local["url"], token or local["token"]
    address = parse_url(url)
    transport = (transport or _variable("CRAIL_TRANSPORT") or "auto").strip().lower()
    if transport not in ("auto", *TRANSPORTS):
        raise ValueError(f"the transport is auto, shm, rdma or tcp, not {transport!r}")
    location = location or _variable("CRAIL_LOCATION")
    if location is not None and len(location) > limits.LABEL_LENGTH:
        raise ValueError(f"a location may have {limits.LABEL_LENGTH} characters")
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"the timeout is a positive number of seconds, not {timeout!r}")
    return Settings(address, _token(token, address), transport, location, float(timeout))


@contextlib.contextmanager
def advertise_local_cluster(url: str, token: str) -> Iterator[bool]:
    """Makes this the cluster that clients find by default. False if another already is."""
    path = _notice_path()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "w") as notice:
        try:
            # The lock ends with this process, so a notice left by a killed one misleads nobody.
            fcntl.flock(notice, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
            return
        notice.truncate()
        json.dump({"url": url, "token": token}, notice)
        notice.flush()
        try:
            yield True
        finally:
            notice.truncate(0)


def _token(given: str | None, address: Address) -> str:
    token = given if given is not None else _variable("CRAIL_TOKEN")
    if token is None and (local := _running_local_cluster()) and local["url"] == address.url:
        token = local["token"]
    if token is None or not token.strip():
        raise PermissionError(errno.EACCES, f"no token for {address.url}: set CRAIL_TOKEN")
    return clean_token(token)


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _running_local_cluster() -> dict[str, str] | None:
    with contextlib.suppress(OSError, ValueError, RuntimeError), _notice_path().open() as notice:
        try:
            fcntl.flock(notice, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            found: dict[str, str] = json.load(notice)
            return found
    return None


def _notice_path() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state) / "crail" / "local.json"
