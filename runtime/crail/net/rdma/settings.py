"""The CRAIL_RDMA_* settings of endpoint groups, and the CRAIL_RPC_* settings of servers.

A field's description is what an error tells the user to write instead.
"""

import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

# The most that one message, or one fragment of a larger one, takes in a receive buffer.
RPC_BUFFER = 8 << 10

_LONGEST_QUEUE = 1 << 15


def _count(default: int | None, least: int, most: int) -> Any:
    return Field(default, ge=least, le=most, description=f"a whole number from {least} to {most}")


class _Settings(pydantic.BaseModel, frozen=True, defer_build=True):
    prefix: ClassVar[str]

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        variables = {name: cls.prefix + name.upper() for name in cls.model_fields}
        texts = {
            name: environment.get(variable, "").strip() for name, variable in variables.items()
        }
        try:
            settings = cls.model_validate({name: text for name, text in texts.items() if text})
        except pydantic.ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            remedy = f"write {cls.model_fields[name].description}"
            raise ValueError(f"{variables[name]}={texts[name]!r}: {remedy}") from None
        return settings._checked()

    def _checked(self) -> Self:
        """Applies the rules that one field's own bounds cannot express."""
        raise NotImplementedError


class GroupSettings(_Settings, frozen=True):
    prefix = "CRAIL_RDMA_"

    mode: Literal["passive", "active"] = Field("passive", description="passive or active")
    max_wr: int = _count(64, 1, _LONGEST_QUEUE)
    max_sge: int | None = _count(None, 1, 1024)  # None leaves it to the device.
    cq_size: int = _count(64, 1, 1 << 30)
    connect_timeout: float = Field(
        10.0, gt=0, le=3600, description="a number of seconds above 0 and up to 3600"
    )

    def _checked(self) -> Self:
        if self.cq_size >= self.max_wr:
            return self
        if "cq_size" not in self.model_fields_set:
            return self.model_copy(update={"cq_size": self.max_wr})
        if "max_wr" not in self.model_fields_set:
            return self.model_copy(update={"max_wr": self.cq_size})
        raise ValueError(
            f"CRAIL_RDMA_CQ_SIZE={self.cq_size} cannot hold the completions of "
            f"CRAIL_RDMA_MAX_WR={self.max_wr} requests; raise the one or lower the other"
        )


_Cpus = Annotated[
    frozenset[pydantic.NonNegativeInt],
    BeforeValidator(lambda cpus: cpus.split(",") if isinstance(cpus, str) else cpus),
]


class RpcSettings(_Settings, frozen=True):
    prefix = "CRAIL_RPC_"

    affinity: _Cpus = Field(
        frozenset(), description="CPU numbers with commas between them, as in 0,2"
    )
    polling: bool = Field(False, description="true or false")
    max_inline: int = _count(0, 0, RPC_BUFFER)
    recv_queue: int = _count(8, 1, _LONGEST_QUEUE)
    send_queue: int = _count(8, 1, _LONGEST_QUEUE)
    poll_size: int = _count(32, 1, 1 << 30)
    cluster_size: int = _count(128, 1, 1 << 20)

    def take_cpus(self) -> None:
        """Binds this thread, and those that it starts, to `affinity`."""
        if self.affinity:
            os.sched_setaffinity(0, self.affinity)

    def _checked(self) -> Self:
        if forbidden := self.affinity - (allowed := os.sched_getaffinity(0)):
            given, listed = (",".join(map(str, sorted(cpus))) for cpus in (self.affinity, allowed))
            cause = f"this process may not use CPU {min(forbidden)}; choose of {listed}"
            raise ValueError(f"CRAIL_RPC_AFFINITY={given!r}: {cause}")
        most = self.cluster_size * (self.recv_queue + self.send_queue)
        if "poll_size" in self.model_fields_set and self.poll_size > most:
            raise ValueError(
                f"CRAIL_RPC_POLL_SIZE={self.poll_size} is more than the {most} completions "
                "that cluster_size * (recv_queue + send_queue) allows; lower it"
            )
        return self
