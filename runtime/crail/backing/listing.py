"""Lists a bucket for the NameNode, which compares each page with what it has."""

from crail.backing.bucket import Listed, Unreadable
from crail.backing.session import Session, as_text
from crail.wire import backing as calls
from crail.wire import limits
from crail.wire.backing import ListJob


def list_bucket(session: Session, job: ListJob) -> None:
    number = 0
    for page in session.bucket.pages(after=job.after):
        _send(session, job, number, page, is_last=False)
        number += 1
    _send(session, job, number, [], is_last=True)


def _send(session: Session, job: ListJob, number: int, page: list[Listed], is_last: bool) -> None:
    reasons = [_why_unfit(listed) for listed in page]
    fit = tuple(listed for listed, reason in zip(page, reasons, strict=True) if not reason)
    unfit = tuple((as_text(it.key), why) for it, why in zip(page, reasons, strict=True) if why)
    while not session.call(calls.merge_listing, session.id, job.id, number, fit, unfit, is_last):
        pass  # The NameNode does a part at a time, and serves others in between.


def _why_unfit(listed: Listed) -> str | None:
    """S3 has no such keys, but a directory may."""
    if isinstance(listed, Unreadable):
        return listed.version
    try:
        is_too_long = len(listed.key.encode()) > limits.PATH_BYTES
    except UnicodeEncodeError:
        return "its name is not UTF-8, which names in the store must be"
    return f"a path may have {limits.PATH_BYTES} bytes" if is_too_long else None
