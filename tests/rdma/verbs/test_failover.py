from crail.rpc.rdma_channel import RdmaChannel
from tests.data import MIB, noise
from tests.process.namenodes import ReplicatedCluster
from tests.rdma.rig import ADDRESS


def test_calls_follow_the_lead_and_stay_on_rdma(watch):
    with ReplicatedCluster(1, each={"rdma": ADDRESS}, rdma=ADDRESS, lease_time=120) as cluster:
        (a, b), fs = cluster.namenodes, cluster.connect(transport="rdma", timeout=120)
        cluster.wait_for_roles(a="leader", b="standby")
        with fs.open("/open", "wb") as file:
            file.write(noise(2 * MIB))
            a.pause()
            fs.put("/frozen", b"1")
            a.resume()
            cluster.wait_for_roles(a="standby", b="leader")
            b.kill()
            fs.put("/killed", b"2")
        assert fs.get("/open") == noise(2 * MIB)
        over_rdma = watch(RdmaChannel, "send", lambda *_: None)
        assert [fs.get("/frozen"), fs.get("/killed")] == [b"1", b"2"]
        assert len(over_rdma) == 2
