import numpy

from crail import h5
from crail.rpc.channel import SocketChannel
from crail.wire.framing import decode
from tests.data import MIB
from tests.rdma.rig import ADDRESS


def test_a_container_is_written_and_read_over_rdma(cluster, fs, watch):
    server, data = cluster.add_objectserver(rdma=ADDRESS), numpy.arange(MIB // 4)
    on_tcp = watch(SocketChannel, "send", lambda _, channel, message: message)
    try:
        with h5.File("/run.h5", "w", client=fs) as file:
            file["grid"] = data
            file.attrs["note"] = "long " * 5000
        with h5.File("/run.h5", client=fs) as file:
            assert numpy.array_equal(file["grid"][:], data)
            assert file.attrs["note"] == "long " * 5000
    finally:
        server.kill()
    # Leases are renewed over TCP. The rest is the two steps of its handshake, and of one with the
    # ObjectServer.
    assert len([message for message in on_tcp if decode(message)[0] != "renew"]) == 4
    assert fs.counters()["rdma"] >= 2 * data.nbytes
