"""Backings and the example that trains from a bucket, with MinIO beside the lab's control plane."""

import io
import json
import os
import re
import subprocess
import sys

import numpy
import pytest

from crail_operator.api.objects import condition, dig
from tests.kube.nodes.client import Client
from tests.kube.nodes.cluster import all_ready
from tests.kube.nodes.examples import EXAMPLES, example_text
from tests.lab.kube import POLL, SYSTEM, CommandError
from tests.lab.objects import datanode, namenode
from tests.waiting import until

EXAMPLE = EXAMPLES / "bucket_training.py"


def test_a_job_trains_from_a_bucket_and_a_deleted_backing_loses_nothing(kube, hosts, bucket):
    minio, proxy = bucket.minio, bucket.proxy
    wrong, right = "not-the-password", minio.environment["AWS_SECRET_ACCESS_KEY"]
    manifest = example_text("bucket-training.yaml")

    def wait_for(what, field, value):
        until(lambda: dig(kube.get(what), "status", field) == value, what=field, interval=POLL)

    def assert_no_credential():
        shown = kube.kubectl("get", "crail,pods,events", "-o=yaml")
        shown += "".join(kube.kubectl("logs", pod) for pod in kube.pods("backing"))
        shown += kube.within(SYSTEM).kubectl("logs", "deploy/crail-operator")
        assert [password for password in (wrong, right) if password in shown] == []

    # The first keys are wrong, and the right ones take effect by themselves.
    kube.apply(bucket.secret(AWS_SECRET_ACCESS_KEY=wrong))
    kube.apply(namenode(), datanode())
    kube.kubectl("create", "configmap", "bucket-training", f"--from-file={EXAMPLE}")
    make = sys.executable, EXAMPLE, "--make-shards", f"s3://{bucket.name}/shards"
    subprocess.run(make, env=os.environ | minio.environment, check=True)
    kube.kubectl("apply", "-f", "-", stdin=manifest)
    kube.await_reason("backing/shards", "BucketError", "the secret key is wrong")
    assert_no_credential()
    kube.apply(bucket.secret())
    client = Client(kube, hosts[0])
    all_ready(kube, "backing/shards", "backing/checkpoints")

    kube.kubectl("wait", "--for=condition=Complete", "job/bucket-training", "--timeout=150s")
    assert re.search(r"epoch 3: 9\d.\d% right", kube.kubectl("logs", "job/bucket-training"))
    assert bucket.names("checkpoints/") == ["epoch-0002.npz", "epoch-0003.npz"]
    last = bucket.get("checkpoints/epoch-0003.npz")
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
    until(lambda: "late" in bucket.names("checkpoints/"), what="its write-back", interval=POLL)
    assert len(bucket.names("shards/")) == 16
