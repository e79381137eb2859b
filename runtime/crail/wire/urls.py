"""A bucket's URL, as people type it."""

import os
import re

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.S)
_ALIASES = {"s3a": "s3", "local": "file", "gcs": "gs"}
_BUCKET_NAME = re.compile(r"[A-Za-z0-9._-]{1,255}")
URL_EXAMPLE = "write s3://BUCKET/PREFIX, file:///DIRECTORY or another fsspec URL"
# A password may hold a slash or an @. But a number between a colon and a slash is a port.
_USER = re.compile(r"(?<=://)(?:[^/@:\[]*:(?!\d+/).*|[^/]*)@", re.S)


def clean_url(text: str) -> str:
    """The one spelling of a URL that is recorded, compared and shown. It holds no credential."""
    return parse_url(text)[1]


def parse_url(text: str) -> tuple[str, str, list[str]]:
    """Returns the URL with its credentials, the URL without them, and the credentials."""
    text = text.strip()
    if text.startswith(("/", "~/")):
        text = f"file://{text}"
    # A text that is refused is not repeated, since nobody knows where its secrets are.
    if not (match := _SCHEME.fullmatch(text)):
        raise ValueError(f"the bucket's URL does not begin with a scheme; {URL_EXAMPLE}")
    if not text.isprintable():
        raise ValueError("the bucket's URL has a line break or another control character in it")
    scheme, rest = _ALIASES.get(match[1].lower(), match[1].lower()), match[2]
    if scheme == "file":
        url = f"file://{_local_path(rest)}"
        return url, url, []
    whole = f"{scheme}://{rest}"
    links = [_split_credentials(link) for link in re.split(r"::(?=[a-z0-9]+://)", whole)]
    url = "::".join(link for link, _ in links)
    if scheme == "s3":
        if url != whole:
            remedy = "give keys as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            raise ValueError(f"an s3:// URL takes neither keys nor a query; {remedy}")
        check_bucket_name(rest.partition("/")[0])
    if scheme == "crail":
        raise ValueError(f"a store cannot back a directory; {URL_EXAMPLE}")
    if url.endswith(("/*", "/**")):
        raise ValueError("the bucket's URL names a prefix and not a pattern; leave out the *")
    scheme, _, rest = url.partition("://")
    return whole, f"{scheme}://{rest.rstrip('/')}", [each for _, found in links for each in found]


def _local_path(text: str) -> str:
    path = os.path.expanduser(text.removeprefix("localhost"))
    if not path.startswith("/"):
        raise ValueError("a file:// URL needs an absolute path, as in file:///data")
    return os.path.normpath("/" + path.lstrip("/"))


def check_bucket_name(name: str) -> None:
    if ":" in name:
        raise ValueError("an s3:// URL begins with the bucket; give a server as AWS_ENDPOINT_URL")
    if not _BUCKET_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is no bucket's name; write s3://BUCKET/PREFIX")


def _split_credentials(url: str) -> tuple[str, list[str]]:
    """Returns the URL without its user, password and query, and the secrets among those."""
    secrets = []
    # In Azure's URLs it is the container that stands before the @.
    if (user := _USER.search(url)) and (":" in user[0] or not url.startswith(("abfs", "az:"))):
        url = url[: user.start()] + url[user.end() :]
        secrets.append(user[0][:-1].split(":", 1)[-1])
    url, _, query = url.partition("?")
    return url, secrets + [pair.split("=", 1)[-1] for pair in query.split("&") if pair]
