"""A backing server's memory does not grow with its objects or its readers."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.data import MIB, noise


def test_a_server_stays_under_512_mib(make_cluster, bucket):
    """Its readers want more than that at once, and the store has room to take it all."""
    data, count = noise(MIB) * 32, 20
    bucket.put_all({str(number): data for number in range(count)})
    cluster = make_cluster(1, capacity="768Mi")
    server, fs = cluster.add_backing("/b", bucket.url, bucket.environment), cluster.connect()
    with ThreadPoolExecutor(count) as readers:
        list(readers.map(fs.load, [f"/b/{number}" for number in range(count)]))
    assert server.status.fetched == count * len(data) > 512 * MIB
    status = Path(f"/proc/{server.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10 < 512 * MIB
