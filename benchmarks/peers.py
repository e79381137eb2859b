"""Installs and starts the stores that ours is measured beside. Each has put, get and clear."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from tests.hosts import Host
from tests.waiting import until

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crail-bench"
LIBRARIES = CACHE / f"peers-{sys.implementation.cache_tag}"
VALKEY = CACHE / "valkey" / "bin" / "valkey-server"
PACKAGES = (
    "mooncake-transfer-engine-non-cuda==0.3.13.post1",
    "vineyard==0.24.2",
    "setuptools<81",  # Vineyard imports its pkg_resources.
    "matplotlib",
)

_ISOLATED = "BENCHMARK_IS_ISOLATED"
_MOONCAKE_MASTER = "127.0.0.1:50051"
_MOONCAKE_HOLDER = f"""
import sys
from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
assert store.setup("127.0.0.1", "P2PHANDSHAKE", 512 << 20, 0, "tcp", "", "{_MOONCAKE_MASTER}") == 0
open(sys.argv[1], "w").close()
sys.stdin.read()
"""


def install_and_isolate() -> None:
    if not VALKEY.exists():
        if not shutil.which("micromamba"):
            sys.exit("Valkey comes from conda-forge: install micromamba, and run this again")
        create = ["micromamba", "create", "-qy", "-p", VALKEY.parents[1], "-c", "conda-forge"]
        subprocess.run([*create, "valkey-server"], check=True)
    if not LIBRARIES.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", LIBRARIES]
        subprocess.run([*pip, *PACKAGES], check=True)
    isolate()
    sys.path.append(str(LIBRARIES))


def isolate() -> None:
    """Starts this program again where there is only loopback: two peers listen on every address."""
    if _ISOLATED not in os.environ:
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        os.execvpe("unshare", [*unshare, *sys.orig_argv], os.environ | {_ISOLATED: "1"})
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
        sys.exit("the benchmark's network namespace is not its own")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@contextlib.contextmanager
def valkey(journal: str | None = None, sync: str = "always") -> Iterator[SimpleNamespace]:
    """With a directory it keeps a journal there, as `crail namenode --sync` would.

    `connect` adds a client.
    """
    import redis

    def connect() -> SimpleNamespace:
        client = redis.Redis("127.0.0.1", port)
        calls = {"put": client.set, "get": client.get, "get_many": client.mget}
        return SimpleNamespace(
            **calls, clear=client.delete, connect=connect, address=("127.0.0.1", port)
        )

    assert redis.utils.HIREDIS_AVAILABLE
    port = 6391 if journal else 6390
    command = [VALKEY, "--bind", "127.0.0.1", "--port", port, "--save", ""]
    if journal:
        when = {"always": "always", "interval": "everysec"}[sync]
        command += ["--dir", journal, "--appendonly", "yes", "--appendfsync", when]
    with running(command):
        until(lambda: listens(port))
        yield connect()


@contextlib.contextmanager
def valkey_over_tls(host: Host, directory: str, journal: bool = False) -> Iterator[SimpleNamespace]:
    import redis

    key, certificate, port = f"{directory}/key", f"{directory}/certificate", 6392
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=valkey"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    command = [VALKEY, "--bind", host.ip, "--port", 0, "--tls-port", port, "--save", ""]
    command += ["--tls-key-file", key, "--tls-cert-file", certificate, "--tls-auth-clients", "no"]
    if journal:
        command += ["--dir", directory, "--appendonly", "yes", "--appendfsync", "always"]
    with contextlib.ExitStack() as stack:
        with host.entered():
            stack.enter_context(running([*command, "--protected-mode", "no"]))
        until(lambda: listens(port, host.ip))
        client = redis.Redis(host.ip, port, ssl=True, ssl_cert_reqs="none")
        yield SimpleNamespace(put=client.set, get=client.get, address=(host.ip, port))


@contextlib.contextmanager
def mooncake() -> Iterator[SimpleNamespace]:
    """A process of its own holds the memory, so that every byte crosses TCP, as ours do."""
    os.environ |= {
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
        "GLOG_minloglevel": "3",
        "MC_LOG_LEVEL": "ERROR",
    }
    from mooncake.store import MooncakeDistributedStore

    master = LIBRARIES / "mooncake" / "mooncake_master"
    master.chmod(0o755)
    with (
        tempfile.TemporaryDirectory() as scratch,
        running([master, "-rpc_address=127.0.0.1", "-enable_metric_reporting=false"]),
    ):
        until(lambda: listens(50051))
        ready = Path(scratch, "ready")
        with running([sys.executable, "-c", _MOONCAKE_HOLDER, ready]):
            until(ready.exists)
            store = MooncakeDistributedStore()
            assert not store.setup(
                "127.0.0.1", "P2PHANDSHAKE", 0, 64 << 20, "tcp", "", _MOONCAKE_MASTER
            )
            yield SimpleNamespace(
                put=store.put, get=store.get, clear=lambda key: store.remove(key, True), store=store
            )
            store.close()


@contextlib.contextmanager
def vineyard() -> Iterator[SimpleNamespace]:
    """Raw blobs in shared memory, copied out as ours are. It is spared the lookup of a name."""
    import vineyard

    def put(key: str, value: bytes) -> None:
        blob = client.create_blob(len(value))
        blob.copy(0, value)
        ids[key] = blob.seal(client).id

    ids = {}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "socket")
        options = ["--socket", path, "--size=512M", "--meta=local", "--rpc=false"]
        with running(
            [LIBRARIES / "vineyard" / "bdist" / "vineyardd", *options, "--reserve_memory"]
        ):
            until(path.exists)
            client = vineyard.connect(str(path))
            yield SimpleNamespace(
                put=put,
                get=lambda key: bytes(memoryview(client.get_blob(ids[key]))),
                clear=lambda key: client.delete(ids.pop(key)),
            )


@contextlib.contextmanager
def running(command: list[object]) -> Iterator[None]:
    with subprocess.Popen(
        [str(part) for part in command],
        env=os.environ | {"PYTHONPATH": str(LIBRARIES)},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            yield
        finally:
            process.kill()


def listens(port: int, ip: str = "127.0.0.1") -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((ip, port)) == 0
