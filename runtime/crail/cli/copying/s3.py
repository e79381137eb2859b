"""The backend for S3 and the services that speak its API.

s3fs supplies the settings, credentials and retries, but the requests are made here. Its file
methods tidy keys and look before they act, whereas a copy needs each key as it is, and one request
for a small file. An object appears whole or not at all, so no temporary name is needed.
"""

import contextlib
import errno
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from botocore import exceptions
from fsspec.asyn import sync

from crail.cli.copying.backend import CHUNK, Entry, Kind, join
from crail.cli.copying.bucket import BucketBackend
from crail.cli.failures import CommandError
from crail.wire.errors import describe, path_error
from crail.wire.urls import check_bucket_name

_PART = 16 << 20
# These two are S3's limits.
_MAX_PARTS = 10_000
_KEYS_PER_DELETE = 1000
# How often in a row a download may break off without having got any further.
_ATTEMPTS = 3
# After one of these, every other file would fail too, and only after its retries.
_FATAL_ERRORS = exceptions.ConnectionError, exceptions.NoCredentialsError
_FATAL_CODES = "NoSuchBucket", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"
_MAY_HIDE_KEYS = (
    "an empty object, and MinIO lists no keys beneath an object's name; remove it if it marks a "
    "directory, or else copy it by `crail cp` without -r"
)


def open_s3(fs: Any, url: str) -> tuple["S3Backend", str]:
    rest = url.partition("://")[2]
    bucket = fs.split_path(rest)[0]
    if not bucket or not rest.startswith(bucket):
        raise ValueError(f"{url!r} names no bucket; write s3://BUCKET/KEY")
    if not bucket.startswith("arn:"):  # That names an access point.
        check_bucket_name(bucket)
    return S3Backend(fs, bucket), f"s3://{rest}"


class S3Backend(BucketBackend):
    """Its paths are whole URLs, which is how errors should name them."""

    def __init__(self, fs: Any, bucket: str) -> None:
        super().__init__()
        self._fs = fs
        self._bucket = bucket
        self._root = f"s3://{bucket}/"
        self._uploads: dict[str, str] = {}  # The path of each multipart upload under way, by id.

    def is_directory(self, path: str) -> bool:
        prefix = self._key(join(path, ""))
        try:
            page = self._call("list_objects_v2", path, Prefix=prefix, MaxKeys=1)
        except PermissionError:
            # Whoever may not list can still read or write an object by its key.
            return path.endswith("/") or not prefix
        return not prefix or bool(page.get("Contents")) or page["IsTruncated"]

    def read(self, path: str) -> Iterator[bytes]:
        """Goes on where a broken connection left off, but only in the same version."""
        position = failures = 0
        same_version: dict[str, str] = {}
        while True:
            rest = {"Range": f"bytes={position}-"} if position else {}
            reply = self._call_on("get_object", path, **same_version, **rest)
            same_version, left = {"IfMatch": reply["ETag"]}, reply["ContentLength"]
            try:
                while left:
                    chunk = sync(self._fs.loop, _read_exactly, reply["Body"], min(left, CHUNK))
                    position, left, failures = position + len(chunk), left - len(chunk), 0
                    yield chunk
                return
            except Exception as error:
                if (failures := failures + 1) == _ATTEMPTS:
                    raise path_error(errno.EIO, path, describe(error)) from error
            finally:
                self._fs.loop.call_soon_threadsafe(reply["Body"].close)

    def has_checksum_of(self, path: str, entry: Entry, chunks: Iterable[bytes]) -> bool:
        """An ETag is usually the MD5 of the bytes or, with `-N`, of the MD5s of N parts."""
        expected, _, parts = entry.etag.strip('"').partition("-")
        digest = hashlib.md5(usedforsecurity=False)
        if not parts:
            for chunk in chunks:
                digest.update(chunk)
        elif part_size := self._call_on("head_object", path, PartNumber=1)["ContentLength"]:
            for part in _md5_of_parts(chunks, part_size):
                digest.update(part)
        return digest.hexdigest() == expected

    def write(self, path: str, chunks: Iterable[bytes], size: int | None = None) -> None:
        part_size = max(_PART, (size or 0) // _MAX_PARTS + 1)
        parts = _regroup(chunks, part_size)
        first = next(parts, b"")
        if len(first) < part_size:
            self._call_on("put_object", path, Body=first)
        else:
            self._upload_parts(path, itertools.chain([first], parts))

    def mkdir(self, path: str) -> None:
        """Does nothing, since a prefix exists as soon as a key has it."""

    def remove(self, entries: Mapping[str, Entry]) -> None:
        paths = [path for path, entry in entries.items() if entry.kind is not Kind.DIRECTORY]
        for path, entry in entries.items():
            if entry.kind is Kind.DIRECTORY:
                paths += (f"{path}/{key}" for key, _ in self._objects(f"{path}/"))
                if (marker := self._head(path)) and not marker.size:
                    paths.append(path)
        for start in range(0, len(paths), _KEYS_PER_DELETE):
            keys = [{"Key": self._key(path)} for path in paths[start : start + _KEYS_PER_DELETE]]
            reply = self._call("delete_objects", paths[start], Delete={"Objects": keys})
            for failure in reply.get("Errors", ()):
                number = errno.EACCES if failure["Code"] == "AccessDenied" else errno.EIO
                cause = f"not removed: {failure['Message']}"
                raise path_error(number, self._root + failure["Key"], cause)

    def remove_marker(self, path: str, marker: str) -> None:
        try:
            super().remove_marker(path, marker)
        except PermissionError:
            # A bucket for backups often lets its users write but not delete.
            self.write(join(path, marker), [])

    def abort_writes(self) -> None:
        for upload, path in self._uploads.copy().items():
            self._abort(path, upload)

    def _upload_parts(self, path: str, parts: Iterable[bytes]) -> None:
        upload = self._call_on("create_multipart_upload", path)["UploadId"]
        self._uploads[upload] = path
        try:
            sent = []
            for number, part in enumerate(parts, 1):
                reply = self._call_on(
                    "upload_part", path, UploadId=upload, PartNumber=number, Body=part
                )
                sent.append({"PartNumber": number, "ETag": reply["ETag"]})
            self._abort_earlier_attempts(path, upload, sent)
            self._call_on(
                "complete_multipart_upload", path, UploadId=upload, MultipartUpload={"Parts": sent}
            )
        except BaseException:
            self._abort(path, upload)
            raise
        finally:
            del self._uploads[upload]

    def _abort_earlier_attempts(self, path: str, upload: str, sent: list[dict[str, Any]]) -> None:
        """The parts of a killed upload are in no listing, but are kept and billed until aborted.

        S3 lets nobody mark an upload, so ours are known by having the very parts that were sent.
        """
        ours = {(part["PartNumber"], part["ETag"]) for part in sent}
        with contextlib.suppress(OSError):
            found = self._call("list_multipart_uploads", path, Prefix=self._key(path))
            for each in found.get("Uploads", ()):
                if each["Key"] == self._key(path) and each["UploadId"] != upload:
                    reply = self._call_on("list_parts", path, UploadId=each["UploadId"])
                    parts = {(part["PartNumber"], part["ETag"]) for part in reply.get("Parts", ())}
                    if parts and parts <= ours:
                        self._abort(path, each["UploadId"])

    def _abort(self, path: str, upload: str) -> None:
        with contextlib.suppress(OSError, CommandError):
            self._call_on("abort_multipart_upload", path, UploadId=upload)

    def _head(self, path: str) -> Entry | None:
        with contextlib.suppress(FileNotFoundError):
            if self._key(path):
                reply = self._call_on("head_object", path)
                size, headers = reply["ContentLength"], reply["ResponseMetadata"]["HTTPHeaders"]
                reason = _MAY_HIDE_KEYS if not size and "MinIO" in headers.get("server", "") else ""
                return Entry(Kind.FILE, size, etag=reply.get("ETag", ""), reason=reason)
        return None

    def hidden_file(self, directory: str) -> Entry | None:
        # Rights are often given for `prefix/*`, which does not cover the key `prefix` itself.
        with contextlib.suppress(PermissionError):
            return super().hidden_file(directory)
        return None

    def _objects(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        start = self._key(prefix)
        after: dict[str, str] = {}
        while True:
            page = self._call("list_objects_v2", prefix, Prefix=start, **after)
            for each in page.get("Contents", ()):
                entry = Entry(Kind.FILE, each["Size"], etag=each.get("ETag", ""))
                yield each["Key"].removeprefix(start), entry
            if not page["IsTruncated"]:
                return
            after = {"ContinuationToken": page["NextContinuationToken"]}

    def _key(self, path: str) -> str:
        return path[len(self._root) :]

    def _call_on(self, method: str, path: str, **arguments: Any) -> Any:
        return self._call(method, path, Key=self._key(path), **arguments)

    def _call(self, method: str, path: str, **arguments: Any) -> Any:
        """Makes one request. `path` is what an error names."""
        try:
            return self._fs.call_s3(method, self._fs.req_kw, Bucket=self._bucket, **arguments)
        except Exception as error:
            # s3fs raises built-in errors, and keeps the service's answer in their cause.
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if isinstance(error, _FATAL_ERRORS) or code in _FATAL_CODES:
                raise CommandError(f"{path}: {describe(error)}") from error
            if code == "PreconditionFailed":
                raise path_error(errno.ESTALE, path, "it changed while it was read") from error
            if code in ("NoSuchKey", "404"):
                raise path_error(errno.ENOENT, path) from error
            number = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
            raise path_error(number, path, describe(error)) from error


async def _read_exactly(body: Any, size: int) -> bytes:
    pieces = []
    while size:
        if not (piece := await body.read(size)):
            raise EOFError("the download ended early")
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def _cut(chunks: Iterable[bytes], size: int) -> Iterator[Iterator[memoryview]]:
    """Cuts a stream into parts of `size` bytes and a shorter last one, each as its pieces."""

    def numbered() -> Iterator[tuple[int, memoryview]]:
        position = 0
        for chunk in chunks:
            rest = memoryview(chunk)
            while rest:
                piece = rest[: size - position % size]
                yield position // size, piece
                position, rest = position + len(piece), rest[len(piece) :]

    for _, part in itertools.groupby(numbered(), key=lambda each: each[0]):
        yield (piece for _, piece in part)


def _regroup(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    return (b"".join(part) for part in _cut(chunks, size))


def _md5_of_parts(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    for part in _cut(chunks, size):
        digest = hashlib.md5(usedforsecurity=False)
        for piece in part:
            digest.update(piece)
        yield digest.digest()
