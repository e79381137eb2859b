"""What the store does and says while its servers stop and start."""

from tests.data import MIB, noise
from tests.waiting import until


def test_blocks_are_not_missing_while_their_datanode_has_time_to_rejoin(make_cluster):
    cluster = make_cluster(1, dead_time=3)
    cluster.connect().put("/f", noise(MIB))
    cluster.datanodes[0].pause()
    cluster.namenode.restart()
    status = cluster.status()
    assert (status.missing, status.datanodes[0].shown_state) == (0, "joining")
    until(lambda: cluster.status().missing == 1)
    assert cluster.datanodes[0].status.shown_state == "dead"
