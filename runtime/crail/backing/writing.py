"""A backing server's jobs under write-back. namenode/state/backing/writes.py has the protocol."""

import contextlib
import errno
import time
from collections.abc import Iterator, Sequence

import xxhash

from crail.backing.bucket import Changed, Listed, Source
from crail.backing.content import Content
from crail.backing.session import Session, as_text
from crail.wire import backing as calls
from crail.wire import limits
from crail.wire.backing import CheckJob, DeleteJob, UploadJob

# Each of a server's jobs may hold two of these, while it compares a file with an object.
_CHUNK = 2 << 20


def upload(session: Session, job: UploadJob) -> None:
    with _reporting_conflicts(session, job), contextlib.closing(Content(session, job)) as content:
        guard, like = _Guard(session, job.id, content), job.source[0] if job.source else None
        try:
            version = session.bucket.write(
                job.key, content.size, content.read, job.expected, guard, like
            )
        except Changed:
            # An object that has these very bytes is in nobody's way. It may be from an attempt
            # whose answer was lost, or that a restored journal has forgotten.
            found = session.bucket.head(job.key)
            if found is None or found.version == job.expected or found.size != content.size:
                raise
            content.rewind()
            theirs = _reader(session, job.id, found)
            if any(content.read(size) != theirs(size) for size in _chunks(found.size)):
                raise
            guard.permit()
            version = found.version
        session.call(calls.write_done, session.id, job.id, version)


def delete(session: Session, job: DeleteJob) -> None:
    with _reporting_conflicts(session, job):
        version = job.expected
        if not version and (found := session.bucket.head(job.key)) and not found.size:
            version = found.version
        if version:
            session.bucket.delete(job.key, version, _Guard(session, job.id, None))
        session.call(calls.write_done, session.id, job.id, None)


def check(session: Session, job: CheckJob) -> None:
    # This comes first, so that the upload cannot become an object after the look.
    if job.upload:
        session.bucket.abandon(job.key, *job.upload)
    version = job.expected
    if job.content:
        (size, digest), found = job.content, session.bucket.head(job.key)
        if found is None:
            version = version if digest else None
        elif digest and found.version != version and found.size == size:
            with contextlib.suppress(Changed):
                version = found.version if _digest(session, job.id, found) == digest else version
    session.call(calls.write_done, session.id, job.id, version)


class _Guard:
    def __init__(self, session: Session, job: int, content: Content | None) -> None:
        self._session = session
        self._job = job
        self._content = content

    def beginning(self, others: Sequence[str]) -> None:
        # With more than can be recorded, none may be taken for ours.
        if len(others) <= limits.OTHER_UPLOADS:
            self._session.call(calls.note_upload, self._session.id, self._job, None, tuple(others))

    def begun(self, upload: str) -> None:
        self._session.call(calls.note_upload, self._session.id, self._job, upload, ())

    def permit(self) -> float:
        session, content = self._session, self._content
        written = (content.id, content.size, content.digest) if content else (0, 0, "")
        # The permit runs from some moment after this one.
        asked_at = time.monotonic()
        if (seconds := session.call(calls.permit_write, session.id, self._job, *written)) is None:
            raise OSError(errno.ECANCELED, "the file has changed meanwhile")
        return asked_at + seconds


@contextlib.contextmanager
def _reporting_conflicts(session: Session, job: UploadJob | DeleteJob) -> Iterator[None]:
    try:
        yield
    except Changed as error:
        found, url = session.bucket.head(job.key), session.bucket.url_of(job.key)
        if job.key.endswith("/") or (reason := _reason(job, found, url, error.filename)) is None:
            raise OSError(errno.EAGAIN, "the bucket has dropped the change", url) from None
        theirs = found and (found.key, found.size, found.version, found.mtime)
        session.call(calls.write_conflicts, session.id, job.id, as_text(reason), theirs)


def _reason(job: UploadJob | DeleteJob, found: Listed | None, url: str, changed: str) -> str | None:
    if (found.version if found else None) == job.expected:
        lost = f"a part of it was only in {changed}, which somebody else has changed or deleted"
        return None if changed == url and not _is_own_source_stale(job) else lost
    if found is None:
        return f"somebody else has deleted {url}"
    return f"somebody else has {'written' if job.expected is None else 'changed'} {url}"


def _is_own_source_stale(job: UploadJob | DeleteJob) -> bool:
    source = job.source if isinstance(job, UploadJob) else None
    return source is not None and source[0] == job.key and source[1] != job.expected


def _reader(session: Session, job: int, found: Listed) -> Source:
    offset = 0

    def read(size: int) -> bytearray:
        nonlocal offset
        session.note_progress(job)
        offset += size
        return session.bucket.read(found.key, found.version, offset - size, size)

    return read


def _digest(session: Session, job: int, found: Listed) -> str:
    digest, read = xxhash.xxh3_128(), _reader(session, job, found)
    for size in _chunks(found.size):
        digest.update(read(size))
    return digest.hexdigest()


def _chunks(size: int) -> Iterator[int]:
    return (min(_CHUNK, size - offset) for offset in range(0, size, _CHUNK))
