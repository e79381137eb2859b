"""The CRAIL_RDMA_* settings of endpoint groups, and the CRAIL_RPC_* settings of servers."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# The most that one message, or one fragment of a larger one, takes in a receive buffer.
RPC_BUFFER = 8 << 10

_LONGEST_QUEUE = 1 << 15


@dataclass(frozen=True)
class GroupSettings:
    mode: str = "passive"
    max_wr: int = 32
    max_sge: int | None = None  # Left to the device.
    cq_size: int = 64
    connect_timeout: float = 10.0

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "GroupSettings":
        given = _read(
            environment,
            "CRAIL_RDMA_",
            mode=_mode,
            max_wr=_count(1, _LONGEST_QUEUE),
            max_sge=_count(1, 1024),
            cq_size=_count(1, 1 << 30),
            connect_timeout=_seconds,
        )
        given.setdefault("cq_size", max(cls.cq_size, given.get("max_wr", 0)))
        settings = cls(**given)
        if settings.cq_size < settings.max_wr:
            raise ValueError(
                f"CRAIL_RDMA_CQ_SIZE={settings.cq_size} cannot hold the completions of "
                f"CRAIL_RDMA_MAX_WR={settings.max_wr} requests; raise the one or lower the other"
            )
        return settings


@dataclass(frozen=True)
class RpcSettings:
    affinity: frozenset[int] = frozenset()
    polling: bool = False
    max_inline: int = 0
    recv_queue: int = 8
    send_queue: int = 8
    poll_size: int = 32
    cluster_size: int = 128

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "RpcSettings":
        given = _read(
            environment,
            "CRAIL_RPC_",
            affinity=_allowed_cpus,
            polling=_switch,
            max_inline=_count(0, RPC_BUFFER),
            recv_queue=_count(1, _LONGEST_QUEUE),
            send_queue=_count(1, _LONGEST_QUEUE),
            poll_size=_count(1, 1 << 30),
            cluster_size=_count(1, 1 << 20),
        )
        settings = cls(**given)
        most = settings.cluster_size * (settings.recv_queue + settings.send_queue)
        if given.get("poll_size", 0) > most:
            raise ValueError(
                f"CRAIL_RPC_POLL_SIZE={settings.poll_size} is more than the {most} completions "
                "that cluster_size * (recv_queue + send_queue) allows; lower it"
            )
        return settings

    def take_cpus(self) -> None:
        """Binds this thread, and those that it starts, to `affinity`."""
        if self.affinity:
            os.sched_setaffinity(0, self.affinity)


def _read(
    environment: Mapping[str, str], prefix: str, **parsers: Callable[[str], object]
) -> dict[str, Any]:
    given = {}
    for name, parse in parsers.items():
        variable = prefix + name.upper()
        if text := environment.get(variable, "").strip():
            try:
                given[name] = parse(text)
            except ValueError as error:
                raise ValueError(f"{variable}={text!r}: {error}") from None
    return given


def _count(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ValueError(f"write a whole number from {least} to {most}")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and 0 < float(text) <= 3600):
        raise ValueError("write a number of seconds above 0 and up to 3600")
    return float(text)


def _mode(text: str) -> str:
    if text not in ("passive", "active"):
        raise ValueError("write passive or active")
    return text


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("write true or false")
    return text.lower() == "true"


def _allowed_cpus(text: str) -> frozenset[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in parts):
        raise ValueError("write CPU numbers with commas between them, as in 0,2")
    cpus, allowed = frozenset(map(int, parts)), os.sched_getaffinity(0)
    if not cpus <= allowed:
        listed = ",".join(map(str, sorted(allowed)))
        raise ValueError(f"this process may not use CPU {min(cpus - allowed)}; choose of {listed}")
    return cpus
