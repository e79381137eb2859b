"""A bucket in MinIO, which runs beside the lab's control plane."""

import contextlib

from crail_operator.api.names import Kind
from tests import namespaces
from tests.faults.proxy import Proxy
from tests.lab.kube import HUB
from tests.lab.minio import PACKAGE, Minio
from tests.lab.programs import installed


class Bucket:
    name = "my-bucket"  # As in the examples.

    def __init__(self, minio, proxy):
        self.minio = minio
        self.proxy = proxy  # Pods reach MinIO through it.
        minio.client.create_bucket(Bucket=self.name)

    def secret(self, **changes):
        wanted = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"
        keys = {name: self.minio.environment[name] for name in wanted}
        keys["AWS_ENDPOINT_URL"] = f"http://{self.proxy.address}"
        return Kind.Secret.manifest({"name": "bucket-keys"}, stringData=keys | changes)

    def put(self, key, data):
        self.minio.client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self.minio.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def names(self, prefix=""):
        paginator = self.minio.client.get_paginator("list_objects_v2")
        keys = paginator.paginate(Bucket=self.name, Prefix=prefix).search("Contents[].Key")
        return [key.removeprefix(prefix) for key in keys if key]


@contextlib.contextmanager
def bucket_in(lab):
    """Meanwhile the calling thread is in the lab's network."""
    installed("minio", PACKAGE)  # While the package cache is still in reach.
    hub = (lab.lab / "hub.pid").read_text().strip()
    with open("/proc/thread-self/ns/net") as home, open(f"/proc/{hub}/ns/net") as inside:
        namespaces.enter_network(inside.fileno())
        try:
            with (
                contextlib.closing(Minio()) as minio,
                Proxy(("127.0.0.1", minio.port), (HUB, 0)) as proxy,
            ):
                yield Bucket(minio, proxy)
        finally:
            namespaces.enter_network(home.fileno())
