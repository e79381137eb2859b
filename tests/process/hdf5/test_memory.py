"""An ObjectServer's memory is bounded, whatever it is sent and for however many containers."""

import errno
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from crail import h5
from crail.hdf5.api import servers
from crail.hdf5.container import calls
from crail.hdf5.iod import operations as ops
from crail.hdf5.server.collector import Collector
from crail.hdf5.server.handlers import Handlers
from crail.hdf5.server.memory import ServerMemory

MIB = 1 << 20


def memory_of(server, field):
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) << 10


def test_commits_take_a_few_times_their_size_and_large_ones_take_turns(make_hdf5_cluster):
    cluster = make_hdf5_cluster(objectservers=0, capacity="256Mi")
    # Over shm, the arena's pages would count as the server's own.
    server = cluster.add_objectserver(environment={"CRAIL_TRANSPORT": "tcp"})
    fs = cluster.connect()
    with h5.File("/many.h5", "w", client=fs) as f:
        f.attrs["warm"] = np.zeros(MIB, "u1")
        f.flush()
        for number in range(8000):
            f[f"d{number}"] = [number]
        size, before = len(ops.pack(f._session.workspace.operations)), memory_of(server, "VmRSS")
    assert memory_of(server, "VmHWM") - before < 8 * size

    def write(number):
        with h5.File(f"/{number}.h5", "w", client=fs) as f:
            f.attrs["large"] = np.full(33 * MIB, number, "u1")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    assert memory_of(server, "VmHWM") - before < 7 * 33 * MIB
    assert memory_of(server, "VmRSS") - before < 64 * MIB
    assert h5.File("/2.h5", client=fs).attrs["large"][-1] == 2


@pytest.fixture
def memory(fs, monkeypatch):
    """The memory of a small ObjectServer, which runs in this process and serves all its calls."""
    memory = ServerMemory(192 * MIB)
    handlers = Handlers(Collector(fs, memory))
    monkeypatch.setattr(
        servers._Replica, "call", lambda _, call, *given: getattr(handlers, call.name)(*given)
    )
    return memory


def test_what_does_not_fit_is_refused_by_name_and_stays_pending(memory, opened):
    with opened("w") as f:
        f.attrs["large"] = np.ones(5 * MIB, "u1")
        with pytest.raises(OSError, match=r"over 4Mi does not fit .* 192Mi; raise") as raised:
            f.flush()
        assert raised.value.errno == errno.ENOMEM
        memory.largest_operation = 6 * MIB
    assert opened().attrs["large"][-1] == 1


def test_a_shared_transaction_that_does_not_fit_ends_for_all_its_peers(memory, opened):
    opened("w").close()
    memory.shared_operations = 50

    def run(rank):
        with opened("a") as f, f.transaction("step", peers=2, rank=rank):
            f.attrs.update({f"{rank}-{number}": number for number in range(30)})

    with ThreadPoolExecutor(2) as pool:
        errors = [task.exception() for task in [pool.submit(run, rank) for rank in range(2)]]
    assert {type(error) for error in errors} == {OSError, h5.TransactionAborted}
    assert any("over 50 changes" in str(error) for error in errors)
    assert not opened().attrs


def test_a_commit_that_is_stored_in_parts_is_the_same_and_leaves_no_nodes(memory, fs, path, opened):
    memory.changes_bytes = 20_000
    with opened("w") as f, opened("a") as rival:
        for number in range(300):
            f[f"old/{number}"] = f[f"kept/{number}"] = [number]
        f.flush()
        nodes = fs.listdir(f"{path}/nodes")
        servers.servers_of(fs).call(path, calls.collect, path)
        assert len(fs.listdir(f"{path}/nodes")) > 0.9 * len(nodes)
        rival.refresh()
        del f["old"]
        for number in range(300):
            f[f"kept/{number}"][0] = -number
        f.flush()
        rival["kept/7"][0] = 1
        with pytest.raises(h5.ConflictError, match="also written"):
            rival.flush()
    with opened() as f:
        assert list(f) == ["kept"]
        assert all(data[0] == -int(name) for name, data in f["kept"].items())
        assert len(f["kept"]) == 300
