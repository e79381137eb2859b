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
from crail.rpc.tokens import TokenFile
from crail.wire import limits
from crail.wire.addresses import ClusterAddress, parse_url
from crail.wire.tokens import Token


class Settings(NamedTuple):
    address: ClusterAddress
    token: Token
    transport: str
    location: str | None
    timeout: float

    def __repr__(self) -> str:
        return f"Settings({self.address.url!r}, transport={self.transport!r})"


def resolve(
    url: str | None, token: str | None, transport: str | None, location: str | None, timeout: float
) -> Settings:
    named = {"url": url, "token": token, "transport": transport, "location": location}
    for name, value in named.items():
        if not isinstance(value, str | None):
            raise TypeError(f"the {name} is a str, not {type(value).__name__}")
    url = url or variable("CRAIL_URL")
    if url is None:
        local = _running_local_cluster()
        if local is None:
            raise ValueError("no cluster is named: set CRAIL_URL, or start one with `crail local`")
        url, token = local["url"], token or local["token"]
    address = parse_url(url)
    transport = chosen_transport(transport)
    location = _tidy(location or "") or variable("CRAIL_LOCATION")
    if location is not None and len(location) > limits.LABEL_LENGTH:
        raise ValueError(f"a location may have {limits.LABEL_LENGTH} characters")
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"the timeout is a positive number of seconds, not {timeout!r}")
    return Settings(address, _token(token, address), transport, location, float(timeout))


def chosen_transport(given: str | None = None) -> str:
    transport = (given or variable("CRAIL_TRANSPORT") or "auto").strip().lower()
    if transport not in ("auto", *TRANSPORTS):
        source = "the transport" if given else "CRAIL_TRANSPORT"
        raise ValueError(f"{source} is auto, shm, rdma or tcp, not {transport!r}")
    return transport


def variable(name: str) -> str | None:
    """An environment variable, tidied because it often comes from a file. None if it is empty."""
    return _tidy(os.environ.get(name, "")) or None


def token_from_environment() -> Token | None:
    """The file wins, since a pod that mounts its Secret often has that Secret's variables too."""
    if path := variable("CRAIL_TOKEN_FILE"):
        return TokenFile.at(path)
    return variable("CRAIL_TOKEN")


@contextlib.contextmanager
def advertise_local_cluster(url: str, token: str) -> Iterator[bool]:
    """Makes this the cluster that clients find by default. False if another already is."""
    path = _notice_path()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        remedy = "set XDG_STATE_HOME to a directory where the cluster can leave its address"
        raise OSError(error.errno, f"{error.strerror}; {remedy}", error.filename) from None
    with open(descriptor, "w") as notice:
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


def _token(given: str | None, address: ClusterAddress) -> Token:
    token = token_from_environment() if given is None else _tidy(given)
    local = _running_local_cluster() if token is None else None
    if local and set(address.addresses) <= set(parse_url(local["url"]).addresses):
        token = local["token"]
    if not token:
        raise PermissionError(errno.EACCES, f"no token for {address.url}: set CRAIL_TOKEN")
    return token


def _tidy(text: str) -> str:
    """Drops surrounding white space, and the byte-order mark with which some editors begin."""
    return text.removeprefix("\N{BYTE ORDER MARK}").strip()


def _running_local_cluster() -> dict[str, str] | None:
    with contextlib.suppress(OSError, ValueError), _notice_path().open() as notice:
        try:
            fcntl.flock(notice, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            found: dict[str, str] = json.load(notice)
            return found
    return None


def _notice_path() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    if not os.path.isabs(state):
        raise ValueError(f"{state!r} is not an absolute path; set XDG_STATE_HOME or HOME")
    return Path(state) / "crail" / "local.json"
