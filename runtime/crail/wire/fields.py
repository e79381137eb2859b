"""The bounded types of the fields that calls and records have in common."""

from typing import Annotated, TypeVar

from pydantic import Field

from crail.wire import limits

T = TypeVar("T")
# Checked only up to its first wrong item, since pydantic would describe every one.
Many = Annotated[tuple[T, ...], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Checksum = Annotated[int, Field(ge=0)]
Label = Annotated[str, Field(max_length=limits.LABEL_LENGTH)]
Endpoint = Annotated[str, Field(max_length=2 * limits.LABEL_LENGTH)]
Tier = Annotated[int, Field(ge=0, le=limits.TIER)]
Path = Annotated[str, Field(max_length=limits.PATH_BYTES)]
Batch = Annotated[Many[T], Field(max_length=limits.BATCH)]
ShortBatch = Annotated[Many[T], Field(max_length=limits.SHORT_BATCH)]
Written = Annotated[Many[tuple[Count, Checksum]], Field(max_length=limits.PAGE_OF_BLOCKS)]
