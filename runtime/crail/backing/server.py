"""Puts a backing server together. It keeps nothing of its own, so it can be killed at any time.

It listens on no port. It asks the NameNode for jobs, and is the only one that talks to the bucket.
"""

import contextlib
import functools
import itertools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from crail.backing import writing
from crail.backing.fetching import Fetcher
from crail.backing.listing import list_bucket
from crail.backing.memory import limit_heaps
from crail.backing.session import Session, as_text
from crail.backing.urls import open_bucket
from crail.client.blocking.client import Client
from crail.client.internal import session_of
from crail.rpc.process import ServerProcess
from crail.rpc.security import ServerSecurity
from crail.wire import backing as calls
from crail.wire import limits
from crail.wire.backing import BackingOptions, Jobs
from crail.wire.errors import describe

log = logging.getLogger(__name__)

# More than the NameNode gives out at once, so that no job waits here.
_THREADS = 192
_ATTACH_SECONDS = 0.2
_CHECK_SECONDS = 2.0
# This is longer than any pause between retries.
_STALE_TROUBLE_SECONDS = 15.0


@dataclass(frozen=True)
class BackingServerOptions:
    path: str
    url: str
    """As the user gave it, with any credentials."""
    write_back: bool
    refresh: float
    preload: bool
    owner: str
    name: str
    security: ServerSecurity


async def serve(options: BackingServerOptions, process: ServerProcess) -> None:
    limit_heaps()
    server = _Server(options, process)
    try:
        process.thread("check", server.check_bucket)
        process.thread("jobs", server.keep_attached)
        await process.stopped()
    finally:
        server.close()


class _Server:
    def __init__(self, options: BackingServerOptions, process: ServerProcess) -> None:
        self._options = options
        self._process = process
        self._bucket = open_bucket(
            options.url, on_trouble=self._note_trouble, write_back=options.write_back
        )
        self._client = Client()
        self._threads = ThreadPoolExecutor(_THREADS, "job")
        self._session: Session | None = None
        self._trouble: str | None = None
        # Why the bucket has never answered, until it has.
        self._unchecked: str | None = "the bucket has not answered yet"
        self._check_failed = self._is_closed = False
        self._has_checked = threading.Event()
        self._troubled_at = 0.0

    def check_bucket(self) -> None:
        """A server with wrong keys stays up, so that the status can say what is wrong."""
        while not self._is_closed:
            if self._unchecked:
                try:
                    self._bucket.check()
                    self._unchecked, self._check_failed = None, False
                except OSError as error:
                    self._unchecked, self._check_failed = as_text(describe(error)), True
                self._has_checked.set()
            elif self._trouble and time.monotonic() - self._troubled_at > _STALE_TROUBLE_SECONDS:
                # A troubled server gets no jobs beside others, so nothing else would find the end.
                with contextlib.suppress(OSError):
                    self._bucket.check()
            time.sleep(_CHECK_SECONDS)

    def keep_attached(self) -> None:
        """A refusal is raised, and ends the server."""
        while not self._is_closed:
            try:
                self._work(self._attach())
            except (ConnectionError, TimeoutError) as error:
                self._process.unready(describe(error))
            except PermissionError as refusal:
                if not self._options.security.may_yet_pass(refusal):
                    raise
                self._process.unready(describe(refusal))
            finally:
                if self._session is not None:
                    self._session.is_over = True
            time.sleep(_ATTACH_SECONDS)

    def close(self) -> None:
        self._is_closed = True
        if self._session is not None:
            self._session.is_over = True
        self._bucket.close()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def _attach(self) -> Session:
        given, url = self._options, self._bucket.url
        options = BackingOptions(url, given.write_back, given.refresh, given.preload, given.owner)
        earlier = self._session.id if self._session else 0
        arguments = given.path, options, given.name, earlier
        id = session_of(self._client).ask(given.path, calls.attach, *arguments)
        self._session = Session(id, given.path, self._client, self._bucket)
        log.info("serving %r from %r", given.path, url)
        return self._session

    def _work(self, session: Session) -> None:
        fetcher = Fetcher(session)
        # With wrong keys it would fail jobs that another server could do.
        self._has_checked.wait(_CHECK_SECONDS / 2)
        for sequence in itertools.count():
            if session.is_over:
                return
            if self._unchecked is None:
                self._process.ready(session.path)
            elif self._check_failed:
                self._process.unready(self._unchecked)
            moving = tuple(session.take_progress() | fetcher.being_stored())[: limits.BATCH]
            trouble = self._unchecked if self._check_failed else self._trouble
            jobs = session.call(calls.take_jobs, session.id, sequence, moving, trouble)
            self._start(session, fetcher, jobs)

    def _start(self, session: Session, fetcher: Fetcher, jobs: Jobs) -> None:
        def start(id: int, work: Callable[..., None], *arguments: object) -> None:
            self._threads.submit(session.run, id, functools.partial(work, *arguments))

        for fetch in jobs.fetches:
            start(fetch.id, fetcher.fetch, fetch)
        for listing in jobs.listings:
            start(listing.id, list_bucket, session, listing)
        for upload in jobs.uploads:
            start(upload.id, writing.upload, session, upload)
        for deletion in jobs.deletions:
            start(deletion.id, writing.delete, session, deletion)
        for check in jobs.checks:
            start(check.id, writing.check, session, check)

    def _note_trouble(self, cause: str | None) -> None:
        if cause and not self._trouble:
            log.warning("retrying the bucket: %s", cause)
        elif self._trouble and not cause:
            log.debug("the bucket answers again")
        self._trouble, self._troubled_at = cause and as_text(cause), time.monotonic()
