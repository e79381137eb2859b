"""Single requests to S3: how they are sent and signed, and what their failures mean.

s3fs supplies the settings, the credentials and the event loop. Its own retries, and botocore's,
are left out, since a change must be permitted anew before each attempt.
"""

import asyncio
import contextvars
import errno
import os
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import aiohttp
import botocore
import fsspec
from botocore import exceptions
from botocore.utils import parse_timestamp

from crail.backing.bucket import Changed
from crail.backing.credentials import Redactor
from crail.backing.retries import Unavailable

T = TypeVar("T")

_CONFIG = {
    "max_pool_connections": 128,
    "connect_timeout": 5,
    "read_timeout": 30,
    # Many services lack the newer checksums. Every one checks the MD5 that goes with a write.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}
_KEY_VARIABLES = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
_CHECK_KEYS = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_BROKEN = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    aiohttp.ClientError,
    ConnectionError,
    TimeoutError,
    EOFError,
)
_PASSING_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
}
_CHANGED_CODES = {"404", "InvalidRange", "NoSuchKey", "NoSuchUpload", "PreconditionFailed"}
_LASTING_CODES = {
    "NoSuchBucket": (errno.ENXIO, "there is no such bucket; check the URL and AWS_ENDPOINT_URL"),
    "InvalidAccessKeyId": (errno.EACCES, f"the service knows no such key; {_CHECK_KEYS}"),
    "SignatureDoesNotMatch": (errno.EACCES, f"the secret key is wrong; {_CHECK_KEYS}"),
    "ExpiredToken": (errno.EACCES, "the session token has expired; give new keys"),
    "RequestTimeTooSkewed": (errno.EACCES, "this host's clock is far from the service's; set it"),
}

_permitted_until: contextvars.ContextVar[float | None] = contextvars.ContextVar("permitted_until")


class S3Requests:
    def __init__(self, bucket: str, redactor: Redactor) -> None:
        self._bucket = bucket
        self._redactor = redactor
        for name in _KEY_VARIABLES:
            # A Secret that was made with `echo` ends in a line break.
            if name in os.environ:
                os.environ[name] = os.environ[name].strip()
        given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        config = {**_CONFIG, **given, "retries": {"total_max_attempts": 1}}
        self._fs = fsspec.filesystem("s3", skip_instance_cache=True, config_kwargs=config)
        self._client: Any = None
        self._skew = 0.0  # How far the service's clock is at least ahead of ours.

    def call(self, method: str, url: str, until: float | None = None, **arguments: Any) -> Any:
        """Makes one attempt, which the service refuses after `until`. Errors name `url`."""
        return self.run(method, url, lambda: self.send(method, until, **arguments))

    def run(self, method: str, url: str, work: Callable[[], Awaitable[T]]) -> T:
        async def attempt() -> T | OSError:
            try:
                return await work()
            except Exception as error:
                # It is returned, so that no traceback can show the library's own message.
                return self._translate(error, method, url)

        outcome = asyncio.run_coroutine_threadsafe(attempt(), self._fs.loop).result()
        if isinstance(outcome, OSError):
            raise outcome
        return outcome

    async def send(self, method: str, until: float | None = None, **arguments: Any) -> Any:
        client = self._client or await self._connect()
        if extra := {**self._fs.s3_additional_kwargs, **self._fs.req_kw}:
            operation = client.meta.method_to_api_mapping[method]
            known = client.meta.service_model.operation_model(operation).input_shape.members
            arguments = {name: extra[name] for name in extra if name in known} | arguments
        _permitted_until.set(until)
        try:
            reply = await getattr(client, method)(Bucket=self._bucket, **arguments)
        except exceptions.ClientError as error:
            self._note_time(error.response)
            raise
        if method == "head_object":
            self._note_time(reply)
        return reply

    async def _connect(self) -> Any:
        client = await self._fs.set_session()
        if self._client is None:
            self._client = client
            parsers = self._fs.session.get_component("response_parser_factory")
            parsers.set_parser_defaults(timestamp_parser=_parse_time)
            for operation in ("PutObject", "DeleteObject"):
                client.meta.events.register_first(f"choose-signer.s3.{operation}", _choose_signer)
                client.meta.events.register(f"before-sign.s3.{operation}", self._sign_briefly)
        return client

    def _note_time(self, reply: dict[str, Any]) -> None:
        if date := reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("date"):
            self._skew = _parse_time(date).timestamp() - time.time()

    async def _sign_briefly(self, request: Any, request_signer: Any, **given: Any) -> None:
        """Signs in the query, where a signature can say when it expires.

        A condition alone does not stop a request that arrives late: the key may be empty again by
        then, and MinIO ignores the condition of a delete. This way the service itself refuses it.
        """
        if (until := request.context.get("permitted_until")) is None:
            return
        region = request.context.get("signing", {}).get("region") or given["region_name"]
        seconds = max(1, int(until - time.monotonic() + self._skew))
        signer = await request_signer.get_auth_instance(
            given["signing_name"], region, "s3v4-query", expires=seconds
        )
        # The signer would move a body into the query.
        body, request.data = request.data, b""
        signer.add_auth(request)
        request.data = body
        if time.monotonic() > until:
            raise TimeoutError("the request was not sent in time")

    def _translate(self, error: Exception, method: str, url: str) -> OSError:
        if isinstance(error, Changed):
            return error
        if isinstance(error, exceptions.ClientError):
            return self._translate_answer(error.response, method, url)
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            remedy = f"{_CHECK_KEYS}, or set FSSPEC_S3_ANON=true for a public bucket"
            return OSError(errno.EACCES, f"no keys were found; {remedy}", url)
        cause = self._redactor.describe(error)
        return (
            Unavailable(cause, url)
            if isinstance(error, _BROKEN)
            else OSError(errno.EIO, cause, url)
        )

    def _translate_answer(self, answer: dict[str, Any], method: str, url: str) -> OSError:
        details, metadata = answer.get("Error", {}), answer.get("ResponseMetadata", {})
        code, status = details.get("Code", ""), metadata.get("HTTPStatusCode", 0)
        said = self._redactor.describe(f"{code}: {details.get('Message', '')}")
        if code in _LASTING_CODES:
            return OSError(*_LASTING_CODES[code], url)
        if code in _CHANGED_CODES and method != "list_objects_v2":
            return Changed(url)
        # After this, S3 wants the whole upload again, and not only its last request.
        if code == "ConditionalRequestConflict" and method == "complete_multipart_upload":
            return Changed(url)
        if status == 501:
            return OSError(errno.ENOTSUP, f"the service cannot {method} so ({said})", url)
        is_late = status == 403 and "has expired" in said
        if code in _PASSING_CODES or status in (408, 429) or status >= 500 or is_late:
            wait = metadata.get("HTTPHeaders", {}).get("retry-after", "")
            return Unavailable(
                f"the service answers {said}", url, int(wait) if wait.isdecimal() else 0
            )
        if status in (401, 403):
            return OSError(errno.EACCES, f"the keys give no right to {method} ({said})", url)
        return OSError(errno.EIO, f"the service refuses to {method} ({said})", url)


def _choose_signer(signature_version: object, context: dict[str, Any], **_: Any) -> object:
    """Leaves a request that has a deadline to `_sign_briefly`."""
    if signature_version in ("v4", "s3v4") and (until := _permitted_until.get()) is not None:
        context["permitted_until"] = until
        return botocore.UNSIGNED
    return None


def _parse_time(text: str) -> datetime:
    """botocore's own parser would take half the time of a listing."""
    try:
        return parsedate_to_datetime(text) if text.endswith("GMT") else datetime.fromisoformat(text)
    except ValueError:
        parsed: datetime = parse_timestamp(text)
        return parsed
