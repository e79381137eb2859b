"""Stores a directory tree over RDMA, reads it back, and reads on while the DataNode is stopped."""

import sys
import time
from pathlib import Path

from crail.net.rdma.discovery import Host
from tests.cluster import is_stopped
from tests.rdma.rig import ADDRESS, loopback_bytes, rdma_cluster


def require(condition, failure):
    if not condition:
        sys.exit(f"FAILED: {failure}")


def round_trip(fs, files):
    size, on_tcp, began = sum(map(len, files.values())), loopback_bytes(), time.monotonic()
    for path, data in files.items():
        fs.put(path, data)
    stored = time.monotonic()
    print(f"stored {len(files)} files, {size:,} bytes, in {stored - began:.1f} s")
    wrong = [path for path, data in files.items() if fs.get(path) != data]
    require(not wrong, f"these came back changed: {wrong}")
    print(f"read them back in {time.monotonic() - stored:.1f} s: every byte is the same")
    moved, on_tcp = fs.counters(), loopback_bytes() - on_tcp
    print(f"block bytes by transport: {moved}")
    print(f"all TCP traffic meanwhile, by the kernel's count: {on_tcp:,} bytes (heartbeats)")
    require(moved["rdma"] and not (moved["tcp"] or moved["shm"]), "blocks took another way")
    require(on_tcp < size / 20, "TCP carried more than heartbeats")


def read_from_a_stopped_server(fs, datanode, path, data):
    with fs.open(path) as file:
        datanode.pause()
        try:
            print(f"opened {path}, then sent SIGSTOP to the DataNode")
            require(file.read() == data, "the bytes differ")
            require(is_stopped(datanode.pid), "the DataNode ran")
            print(f"read its {len(data):,} bytes, all correct, and the DataNode is still stopped")
        finally:
            datanode.resume()


def main(tree="/usr/lib/python3.11"):
    print(f"RDMA device: {Host().listening_gid(ADDRESS)}")
    local = sorted(path for path in Path(tree).rglob("*") if path.is_file())
    files = {f"/tree/{path.relative_to(tree)}": path.read_bytes() for path in local}
    require(files, f"{tree} holds no file")
    with rdma_cluster(capacity=2 * sum(map(len, files.values())) + (1 << 20)) as cluster:
        print(f'a NameNode and a DataNode are up; copying {tree} with transport="rdma"')
        fs = cluster.connect(transport="rdma")
        round_trip(fs, files)
        largest = max(files, key=lambda path: len(files[path]))
        read_from_a_stopped_server(fs, cluster.datanodes[0], largest, files[largest])


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main(*sys.argv[1:])
