"""A bucket as its owner sees it, with no store in between."""

import secrets
from concurrent.futures import ThreadPoolExecutor


class S3Bucket:
    def __init__(self, minio):
        self.name = f"test-{secrets.token_hex(4)}"
        self.url = f"s3://{self.name}"
        self.environment = minio.environment
        self._client = minio.client
        self._client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self._client.put_object(Bucket=self.name, Key=key, Body=data)

    def put_all(self, objects):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(self.put, objects, objects.values()))

    def get(self, key):
        """None if there is no such object."""
        try:
            return self._client.get_object(Bucket=self.name, Key=key)["Body"].read()
        except self._client.exceptions.NoSuchKey:
            return None

    def delete(self, key):
        self._client.delete_object(Bucket=self.name, Key=key)

    def keys(self):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [each["Key"] for page in pages for each in page.get("Contents", ())]
