from crail.client.doctor import examine


def test_doctor_finds_all_well(cluster, monkeypatch):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    states = {finding.check: finding.state for finding in examine()}
    del states["huge pages"]
    assert set(states.values()) == {"ok"}
    datanode = f"DataNode {cluster.datanodes[0].id} rdma"
    assert {"port state", "GID", "device access", "NameNode rdma", datanode} <= states.keys()
