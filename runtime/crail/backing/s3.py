"""A bucket of S3, or of a service that speaks its API.

Every change carries its condition, and also follows a look at the object, because services differ
in which conditions they heed. MinIO ignores that of a delete, and `If-Match` where no object is.
"""

import base64
import contextlib
import errno
import hashlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from email.header import Header
from typing import Any

from crail.backing.bucket import PAGE, Bucket, Changed, Guard, Listed, Progress, Source
from crail.backing.credentials import Redactor
from crail.backing.retries import Retrier
from crail.backing.s3_requests import S3Requests

PART = 8 << 20
_MAX_PARTS = 10_000  # This is S3's limit.
# How many times `PART` all uploads together may hold in memory.
_PARTS_IN_MEMORY = 8
_CHECK_PATIENCE = 3.0
_HEADERS = "CacheControl", "ContentDisposition", "ContentEncoding", "ContentLanguage", "ContentType"


class S3Bucket(Bucket):
    def __init__(self, url: str, retrier: Retrier, redactor: Redactor) -> None:
        super().__init__(url, retrier)
        name, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._requests = S3Requests(name, redactor)
        self._senders = ThreadPoolExecutor(_PARTS_IN_MEMORY, "crail-part")
        self._memory = _Budget(_PARTS_IN_MEMORY * PART)
        # Each method and condition that the service refuses. Some know only `If-None-Match`.
        self._unconditional: set[tuple[str, ...]] = set()

    def check(self) -> None:
        self._retrier.run(
            lambda: self._requests.call(
                "list_objects_v2", self.url, Prefix=self._prefix, MaxKeys=1
            ),
            patience=_CHECK_PATIENCE,
        )

    def pages(self, prefix: str = "", after: str = "") -> Iterator[list[Listed]]:
        where = {"StartAfter": self._prefix + after} if after else {}
        while True:
            reply = self._retry(
                "list_objects_v2", prefix, Prefix=self._prefix + prefix, MaxKeys=PAGE, **where
            )
            page = [
                _listed(each["Key"].removeprefix(self._prefix), each["Size"], each)
                for each in reply.get("Contents", ())
            ]
            # Whoever compares a listing with what it has would take a key out of order for gone.
            if any(a > b for a, b in itertools.pairwise([after, *(each.key for each in page)])):
                cause = "the service lists keys out of order, as directory buckets and SeaweedFS do"
                raise OSError(errno.ENOTSUP, cause, self.url)
            if page:
                after = page[-1].key
                yield page
            if not reply["IsTruncated"]:
                return
            where = {"ContinuationToken": reply["NextContinuationToken"]}

    def head(self, key: str) -> Listed | None:
        with contextlib.suppress(Changed):
            reply = self._retry("head_object", key, Key=self._prefix + key)
            return _listed(key, reply["ContentLength"], reply)
        return None

    def read_into(
        self,
        key: str,
        version: str,
        offset: int,
        buffer: bytearray | memoryview,
        progress: Progress | None = None,
    ) -> None:
        view, done, url = memoryview(buffer).cast("B"), 0, self.url_of(key)

        async def read_rest() -> None:
            nonlocal done
            span = f"{offset + done}-{offset + len(view) - 1}"
            reply = await self._requests.send(
                "get_object", Key=self._prefix + key, Range=f"bytes={span}", IfMatch=f'"{version}"'
            )
            body = reply["Body"]
            try:
                if _version(reply) != version or reply["ContentLength"] != len(view) - done:
                    raise Changed(url)
                while done < len(view):
                    if not (piece := await body.read(len(view) - done)):
                        raise EOFError("the download ended early")
                    view[done : done + len(piece)] = piece
                    done += len(piece)
                    if progress:
                        progress()
            finally:
                body.close()

        if view:
            self._retrier.run(
                lambda: self._requests.run("get_object", url, read_rest), lambda: done
            )

    def write(
        self,
        key: str,
        size: int,
        source: Source,
        expected: str | None,
        guard: Guard,
        like: str | None = None,
    ) -> str:
        metadata = self._metadata_of(like) if like else {}
        if size <= PART:
            with self._memory.holding(size):
                body = _with_md5(source(size)) | metadata
                return _version(self._change("put_object", key, expected, guard, **body))
        self._expect(key, expected)
        upload = self._begin(key, guard, metadata)
        try:
            guard.begun(upload)
            parts = {"Parts": self._send_parts(key, upload, size, source)}
            method = "complete_multipart_upload"
            return _version(
                self._change(method, key, expected, guard, UploadId=upload, MultipartUpload=parts)
            )
        except BaseException:
            # If this fails too, the guard knows the upload, and a later attempt ends it.
            with contextlib.suppress(OSError):
                self.abandon(key, upload)
            raise

    def delete(self, key: str, expected: str, guard: Guard) -> None:
        try:
            self._change("delete_object", key, expected, guard)
        except Changed:
            if self.head(key):
                raise

    def abandon(self, key: str, upload: str | None, others: Sequence[str] = ()) -> None:
        if upload is None:
            # S3 lets nobody mark an upload. But ours gets no part before its name is on record.
            new = (each for each in self._uploads(key) if each not in others)
            upload = next((each for each in new if self._has_no_parts(key, each)), None)
        if upload is not None:
            with contextlib.suppress(Changed):
                self._retry("abort_multipart_upload", key, Key=self._prefix + key, UploadId=upload)

    def _change(
        self, method: str, key: str, expected: str | None, guard: Guard, **arguments: Any
    ) -> Any:
        def attempt() -> Any:
            self._expect(key, expected)
            condition = {"IfNoneMatch": "*"} if expected is None else {"IfMatch": f'"{expected}"'}
            if (method, *condition) in self._unconditional:
                condition = {}
            url, name, until = self.url_of(key), self._prefix + key, guard.permit()
            try:
                return self._requests.call(method, url, until, Key=name, **condition, **arguments)
            except OSError as error:
                if error.errno != errno.ENOTSUP or not condition:
                    raise
            self._unconditional.add((method, *condition))
            return attempt()

        return self._retrier.run(attempt)

    def _metadata_of(self, key: str) -> dict[str, Any]:
        with contextlib.suppress(Changed):
            reply = self._retry("head_object", key, Key=self._prefix + key)
            # botocore sends only ASCII, and S3 takes anything else as RFC 2047 has it.
            own = {
                name: value if value.isascii() else Header(value, "utf-8").encode(maxlinelen=0)
                for name, value in reply.get("Metadata", {}).items()
            }
            return {name: reply[name] for name in _HEADERS if name in reply} | {"Metadata": own}
        return {}

    def _begin(self, key: str, guard: Guard, metadata: dict[str, Any]) -> str:
        others = self._uploads(key)
        guard.beginning(others)
        attempts = itertools.count()

        def attempt() -> str:
            if next(attempts):
                self.abandon(key, None, others)  # Perhaps only the answer was lost.
            method, name = "create_multipart_upload", self._prefix + key
            reply = self._requests.call(method, self.url_of(key), Key=name, **metadata)
            return str(reply["UploadId"])

        return self._retrier.run(attempt)

    def _send_parts(self, key: str, upload: str, size: int, source: Source) -> list[dict[str, Any]]:
        def send(
            number: int, data: list[bytes | bytearray], held: contextlib.ExitStack
        ) -> dict[str, Any]:
            with held:
                part = {"UploadId": upload, "PartNumber": number, **_with_md5(data.pop())}
                reply = self._retry("upload_part", key, Key=self._prefix + key, **part)
                return {"PartNumber": number, "ETag": reply["ETag"]}

        part_size = max(PART, -(-size // _MAX_PARTS))
        sent: list[Future[dict[str, Any]]] = []
        checked = 0
        try:
            for number, offset in enumerate(range(0, size, part_size), 1):
                length = min(part_size, size - offset)
                with contextlib.ExitStack() as held:
                    held.enter_context(self._memory.holding(length))
                    while checked < len(sent) and sent[checked].done():
                        sent[checked].result()
                        checked += 1
                    data = [source(length)]
                    sent.append(self._senders.submit(send, number, data, held.pop_all()))
            return [each.result() for each in sent]
        finally:
            # A part that arrives after the upload was aborted may be kept, and billed.
            wait(sent)

    def _uploads(self, key: str) -> list[str]:
        """The key's unfinished uploads, oldest first. None show if the keys may not list them."""
        with contextlib.suppress(PermissionError):
            reply = self._retry("list_multipart_uploads", key, Prefix=self._prefix + key)
            found = [each for each in reply.get("Uploads", ()) if each["Key"] == self._prefix + key]
            # SeaweedFS does not say when they began.
            found.sort(key=lambda each: each.get("Initiated", 0))
            return [each["UploadId"] for each in found]
        return []

    def _has_no_parts(self, key: str, upload: str) -> bool:
        with contextlib.suppress(Changed, PermissionError):
            reply = self._retry("list_parts", key, Key=self._prefix + key, UploadId=upload)
            return not reply.get("Parts")
        return False

    def _retry(self, method: str, key: str, **arguments: Any) -> Any:
        return self._retrier.run(lambda: self._requests.call(method, self.url_of(key), **arguments))


class _Budget:
    """Bounds the bytes that threads hold together. One that needs more than all has it alone."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._changed = threading.Condition()
        self._turn = threading.Lock()  # Without turns, small needs could starve a large one.

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        size = min(size, self._total)
        with self._turn, self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify()


def _with_md5(data: bytes | bytearray) -> dict[str, Any]:
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(digest).decode()}


def _version(reply: dict[str, Any]) -> str:
    return str(reply.get("ETag", "")).strip('"')


def _listed(key: str, size: int, reply: dict[str, Any]) -> Listed:
    modified = reply.get("LastModified")
    return Listed(key, size, _version(reply), modified.timestamp() if modified else 0.0)
