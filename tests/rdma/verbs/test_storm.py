import pytest

from tests.faults.storm import Storm
from tests.rdma.rig import ADDRESS, IN_GUEST, LONG


@pytest.mark.timeout(1500)
def test_the_promises_hold_under_faults():
    storm = Storm(5, transports=("rdma",), workers=2, pace=3 if IN_GUEST else 1, rdma=ADDRESS)
    report = storm.run(faults=30 if LONG else 6)
    print(report)
    assert report.violations == []
    assert len(report.faults) == 6
    assert report.outcomes["ok"] > 100
