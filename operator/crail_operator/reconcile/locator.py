"""Asks NameNodes where data lies, without ever making its caller wait for a silent one."""

import time
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from crail.wire.status import Locality
from crail_operator.api.objects import Ref
from crail_operator.plan.actions import Notify
from crail_operator.plan.observed import Observed
from crail_operator.plan.workloads import Target
from crail_operator.reconcile.servers import admin_for

_DEADLINE = 4  # The seconds after which pods go on without an answer.
_REUSE = 3  # How long an answer is good for. A Job makes its pods in several batches.
_USUAL_WAIT = 0.2


@dataclass
class _Lookup:
    expires: float  # Of the wait for an answer, and then of the answer.
    answer: Locality | Notify | None = None

    def settle(self, answer: Locality | Notify) -> None:
        self.expires, self.answer = time.monotonic() + _REUSE, answer


class Locator:
    """Each NameNode takes at most one thread, so a silent one delays only its own pods."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(64, "locate")
        self._lookups: dict[Target, _Lookup] = {}
        self._calls: dict[Ref, Future[None]] = {}

    def answers(
        self, targets: Collection[Target], observed: Observed
    ) -> dict[Target, Locality | Notify]:
        """What is known by now. Ask again for the rest, which takes no longer than _DEADLINE."""
        now = time.monotonic()
        self._calls = {ref: call for ref, call in self._calls.items() if not call.done()}
        # An answer stays while pods wait for their turn, or each batch would wait for it anew.
        self._lookups = {
            target: lookup
            for target, lookup in self._lookups.items()
            if target in targets or (isinstance(lookup.answer, Locality) and now < lookup.expires)
        }
        unasked: dict[Ref, dict[Target, _Lookup]] = defaultdict(dict)
        for target in targets:
            ref = target.namenode
            lookup = self._lookups.setdefault(target, _Lookup(now + _DEADLINE))
            if lookup.answer is not None:
                continue
            if ref not in observed.resources:
                why = f"there is no {ref} in namespace {ref.namespace}"
                lookup.settle(Notify("NoNameNode", why))
            elif now >= lookup.expires:
                lookup.settle(Notify("NoAnswer", f"{ref} gave no answer in {_DEADLINE} s"))
            elif ref not in self._calls:
                unasked[ref][target] = lookup
        calls = {
            ref: self._threads.submit(_ask, ref, lookups, observed)
            for ref, lookups in unasked.items()
        }
        self._calls |= calls
        wait(calls.values(), _USUAL_WAIT)
        return {t: answer for t in targets if (answer := self._lookups[t].answer) is not None}


def _ask(namenode: Ref, lookups: dict[Target, _Lookup], observed: Observed) -> None:
    try:
        with admin_for(namenode, observed) as admin:
            for target, lookup in lookups.items():
                if lookup.answer is not None or time.monotonic() >= lookup.expires:
                    continue
                try:
                    lookup.settle(admin.locality(target.path))
                except (FileNotFoundError, NotADirectoryError):
                    lookup.settle(Notify("NoSuchPath", f"{target} does not exist"))
    except (OSError, ValueError) as error:
        for lookup in lookups.values():
            if lookup.answer is None:
                lookup.settle(Notify("NoAnswer", f"cannot ask {namenode}: {error}"))
