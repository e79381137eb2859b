import pytest

import crail
from tests.data import MIB, noise
from tests.process.namenodes import ClusterWithFile
from tests.rdma.rig import ADDRESS
from tests.waiting import until

NEW = "the-token-that-comes-next"


def test_the_end_of_a_token_cuts_off_its_holders_and_no_job_that_has_the_file(monkeypatch):
    data = noise(MIB)
    with ClusterWithFile(1, 1, each={"rdma": ADDRESS}, rdma=ADDRESS, lease_time=120) as cluster:
        monkeypatch.setenv("CRAIL_TOKEN_FILE", str(cluster.file))
        fixed = cluster.connect(transport="rdma", timeout=60)
        fixed.put("/f", data)
        with crail.connect(cluster.url, transport="rdma", timeout=60) as fs:
            with fixed.open("/f") as held, fs.open("/open", "wb") as file:
                file.write(data)
                assert held.pread(10, 0) == data[:10]
                cluster.write(NEW, "grace=0")
                # These reads are one-sided, so only a closed connection can stop them.
                with pytest.raises(PermissionError):
                    until(lambda: held.pread(MIB, 0) != data, timeout=60)
                file.write(data)
            assert fs.get("/open") == 2 * data
            assert fs.counters()["rdma"] >= 4 * MIB
