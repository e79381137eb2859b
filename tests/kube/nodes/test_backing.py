"""Backings and the example that trains from a bucket, with MinIO beside the lab's control plane."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys

import numpy
import pytest

from crail_operator.api.names import Kind
from crail_operator.api.objects import condition, dig
from tests.faults import namespaces
from tests.faults.proxy import Proxy
from tests.kube.nodes.client import Client, all_ready
from tests.lab.kube import IMAGE, POLL, ROOT, SYSTEM, CommandError
from tests.lab.minio import PACKAGE, Minio
from tests.lab.objects import datanode, namenode
from tests.lab.programs import installed
from tests.waiting import until

HUB = "10.77.0.1"  # The lab's own address, within its network namespace.
BUCKET = "my-bucket"
EXAMPLE = ROOT / "examples/bucket_training.py"


@pytest.fixture
def s3(lab):
    """MinIO, and the proxy by which pods reach it. Meanwhile the test runs in the lab's network."""
    installed("minio", PACKAGE)
    hub = (lab.lab / "hub.pid").read_text().strip()
    with open("/proc/thread-self/ns/net") as home, open(f"/proc/{hub}/ns/net") as inside:
        namespaces.enter_network(inside.fileno())
        try:
            with (
                contextlib.closing(Minio()) as minio,
                Proxy(("127.0.0.1", minio.port), (HUB, 0)) as proxy,
            ):
                minio.client.create_bucket(Bucket=BUCKET)
                yield minio, proxy
        finally:
            namespaces.enter_network(home.fileno())


def test_a_job_trains_from_a_bucket_and_a_deleted_backing_loses_nothing(kube, hosts, s3):
    minio, proxy = s3
    wrong, right = "not-the-password", minio.environment["AWS_SECRET_ACCESS_KEY"]
    manifest = (ROOT / "examples/bucket-training.yaml").read_text()
    manifest = manifest.replace("crail-operator:0.2.0", IMAGE)

    def set_password(password):
        keys = {
            "AWS_ENDPOINT_URL": f"http://{proxy.address}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": minio.environment["AWS_ACCESS_KEY_ID"],
            "AWS_SECRET_ACCESS_KEY": password,
        }
        kube.apply(Kind.Secret.manifest({"name": "bucket-keys"}, stringData=keys))

    def wait_for(what, field, value):
        until(lambda: dig(kube.get(what), "status", field) == value, what=field, interval=POLL)

    def checkpoints():
        listed = minio.client.list_objects_v2(Bucket=BUCKET, Prefix="checkpoints/")["Contents"]
        return [each["Key"].removeprefix("checkpoints/") for each in listed]

    def assert_no_credential():
        shown = kube.kubectl("get", "crail,pods,events", "-o=yaml")
        shown += "".join(kube.kubectl("logs", pod) for pod in kube.pods("backing"))
        shown += kube.within(SYSTEM).kubectl("logs", "deploy/crail-operator")
        assert [password for password in (wrong, right) if password in shown] == []

    # The first keys are wrong, and the right ones take effect by themselves.
    set_password(wrong)
    kube.apply(namenode(), datanode())
    kube.kubectl("create", "configmap", "bucket-training", f"--from-file={EXAMPLE}")
    make = sys.executable, EXAMPLE, "--make-shards", f"s3://{BUCKET}/shards"
    subprocess.run(make, env=os.environ | minio.environment, check=True)
    kube.kubectl("apply", "-f", "-", stdin=manifest)
    kube.await_reason("backing/shards", "BucketError", "the secret key is wrong")
    assert_no_credential()
    set_password(right)
    client = Client(kube, hosts[0])
    all_ready(kube, "backing/shards", "backing/checkpoints")

    kube.kubectl("wait", "--for=condition=Complete", "job/bucket-training", "--timeout=150s")
    assert re.search(r"epoch 3: 9\d.\d% right", kube.kubectl("logs", "job/bucket-training"))
    assert checkpoints() == ["epoch-0002.npz", "epoch-0003.npz"]
    last = minio.client.get_object(Bucket=BUCKET, Key="checkpoints/epoch-0003.npz")["Body"].read()
    assert numpy.load(io.BytesIO(last))["epoch"] == 3
    kube.kubectl("wait", "backing/shards", "--for=jsonpath={.status.preloaded}=100%")
    wait_for("backing/shards", "residentFiles", 16)
    assert_no_credential()

    # A file is written while the bucket is away, and both Backings are deleted.
    proxy.closed_off = True
    proxy.cut()
    client.run("fs.put('/train/checkpoints/late', bytes(100_000))")
    wait_for("backing/checkpoints", "dirtyFiles", 1)
    with pytest.raises(CommandError, match="1 dirty files have not reached the bucket"):
        kube.kubectl("delete", "backings", "--all", "--warnings-as-errors")

    def is_reported():
        return condition(kube.get("namenode/demo"), "Degraded")["reason"] == "DirtyFilesKept"

    until(is_reported, what="the NameNode to say what was kept", interval=POLL)
    until(lambda: kube.events("Detached"), what="the clean one to be detached", interval=POLL)
    left = client.run("print(json.dumps([fs.listdir('/train'), fs.usage('/train').dirty]))")
    assert json.loads(left) == [["checkpoints"], 100_000]

    proxy.closed_off = False
    kube.kubectl("apply", "-f", "-", stdin=manifest.split("---\n")[1])
    until(lambda: "late" in checkpoints(), what="the file to be written back", interval=POLL)
    assert minio.client.list_objects_v2(Bucket=BUCKET, Prefix="shards/")["KeyCount"] == 16
