"""A real S3 server on loopback."""

import contextlib
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import urllib.request
from collections import Counter
from pathlib import Path

import botocore.session

from tests.lab.programs import installed
from tests.waiting import until

PACKAGE = "minio-server=2025.01.20.14.49.07"


class Minio:
    """`client` is botocore's, so that tests see a bucket as it is, and not as s3fs shows it."""

    def __init__(self):
        program = installed("minio", PACKAGE)
        self._directory = Path(tempfile.mkdtemp(prefix="crail-minio-", dir="/dev/shm"))
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        user, password = "tester", secrets.token_hex(12)
        # With these, a client looks nowhere else for a server or for keys.
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "FSSPEC_S3_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": password,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }
        # By default it listens on every address, serves a console, and asks its makers for updates.
        settings = {
            "HOME": str(self._directory),
            "MINIO_ROOT_USER": user,
            "MINIO_ROOT_PASSWORD": password,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_PROMETHEUS_AUTH_TYPE": "public",
        }
        address = f"--address=127.0.0.1:{self.port}"
        self.process = subprocess.Popen(
            [program, "server", "--quiet", address, self._directory / "data"], env=settings
        )
        try:
            until(self._is_ready)
            self.client = self._connect("s3")
        except BaseException:
            self.close()
            raise

    def requests(self):
        """How many requests of each kind it has answered, by its own count."""
        metrics = self._get("/minio/metrics/v3/api/requests")
        found = re.findall(r'^minio_api_requests_total\{name="(\w+)".*\} (\S+)$', metrics, re.M)
        return Counter({name: int(float(count)) for name, count in found})

    def keys_for(self, *actions):
        """Returns the variables for a user who may do only these things."""
        statement = {"Effect": "Allow", "Action": actions, "Resource": "arn:aws:s3:::*"}
        keys = self._connect("sts").assume_role(
            RoleArn="arn:minio:iam:::role/unused",
            RoleSessionName="limited",
            Policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]}),
        )["Credentials"]
        return {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }

    def close(self):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._directory)

    def _connect(self, service):
        return botocore.session.get_session().create_client(
            service,
            "us-east-1",
            endpoint_url=self.url,
            aws_access_key_id=self.environment["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.environment["AWS_SECRET_ACCESS_KEY"],
        )

    def _is_ready(self):
        assert self.process.poll() is None, "MinIO has exited"
        with contextlib.suppress(OSError):
            self._get("/minio/health/cluster")
            return True
        return False

    def _get(self, path):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.url + path, timeout=10) as reply:
            return reply.read().decode()
