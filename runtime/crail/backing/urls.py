"""Opens a bucket by its URL, as people type it."""

import importlib.util
import os
import re
from collections.abc import Callable

import fsspec

from crail.backing.bucket import Bucket
from crail.backing.credentials import Redactor, split_credentials
from crail.backing.directory import DirectoryBucket
from crail.backing.filesystem import FileSystemBucket
from crail.backing.retries import Retrier

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.S)
_ALIASES = {"s3a": "s3", "local": "file", "gcs": "gs"}
_BUCKET_NAME = re.compile(r"[A-Za-z0-9._-]{1,255}")
_EXAMPLE = "write s3://BUCKET/PREFIX, file:///DIRECTORY or another fsspec URL"


def clean_url(text: str) -> str:
    """The one spelling of a URL that is recorded, compared and shown. It holds no credential."""
    return _parse(text)[1]


def open_bucket(
    text: str, patience: float = 60.0, on_trouble: Callable[[str | None], None] | None = None
) -> Bucket:
    """Makes no request yet. A request is retried until it has got no further for `patience`."""
    whole, url, secrets = _parse(text)
    retrier, redactor = Retrier(patience, on_trouble), Redactor(secrets)
    scheme = url.partition("://")[0]
    if scheme == "file":
        return DirectoryBucket(url, retrier)
    if scheme == "s3":
        if importlib.util.find_spec("s3fs") is None:
            raise ValueError("S3 support needs s3fs: pip install '.[s3]' in Crail's checkout")
        from crail.backing.s3 import S3Bucket

        return S3Bucket(url, retrier, redactor)
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise ValueError(f"{url} needs a package that is not installed: {error}") from None
    except ValueError:
        raise ValueError(f"fsspec knows no {scheme}://; {_EXAMPLE}") from None
    return FileSystemBucket(url, retrier, redactor, whole)


def _parse(text: str) -> tuple[str, str, list[str]]:
    """Returns the URL with its credentials, the URL without them, and the credentials."""
    text = text.strip()
    if text.startswith(("/", "~/")):
        text = f"file://{text}"
    # A text that is refused is not repeated, since nobody knows where its secrets are.
    if not (match := _SCHEME.fullmatch(text)):
        raise ValueError(f"the bucket's URL does not begin with a scheme; {_EXAMPLE}")
    if not text.isprintable():
        raise ValueError("the bucket's URL has a line break or another control character in it")
    scheme, rest = _ALIASES.get(match[1].lower(), match[1].lower()), match[2]
    if scheme == "file":
        url = f"file://{_local_path(rest)}"
        return url, url, []
    whole = f"{scheme}://{rest}"
    links = [split_credentials(link) for link in re.split(r"::(?=[a-z0-9]+://)", whole)]
    url = "::".join(link for link, _ in links)
    if scheme == "s3":
        if url != whole:
            remedy = "give keys as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            raise ValueError(f"an s3:// URL takes neither keys nor a query; {remedy}")
        _check_bucket_name(rest.partition("/")[0])
    if scheme == "crail":
        raise ValueError(f"a store cannot back a directory; {_EXAMPLE}")
    if url.endswith(("/*", "/**")):
        raise ValueError("the bucket's URL names a prefix and not a pattern; leave out the *")
    scheme, _, rest = url.partition("://")
    return whole, f"{scheme}://{rest.rstrip('/')}", [each for _, found in links for each in found]


def _local_path(text: str) -> str:
    path = os.path.expanduser(text.removeprefix("localhost"))
    if not path.startswith("/"):
        raise ValueError("a file:// URL needs an absolute path, as in file:///data")
    return os.path.normpath("/" + path.lstrip("/"))


def _check_bucket_name(name: str) -> None:
    if ":" in name:
        raise ValueError("an s3:// URL begins with the bucket; give a server as AWS_ENDPOINT_URL")
    if not _BUCKET_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is no bucket's name; write s3://BUCKET/PREFIX")
