"""The retry table, by which a call that is sent again takes effect once."""

import errno

from crail.namenode.state.changes import Answered
from crail.namenode.state.core import State
from crail.wire import limits
from crail.wire.calls import CallId

_CALLERS = 100_000


def recall(state: State, call_id: CallId) -> Answered | None:
    """How this call ended before, if it has been carried out."""
    caller, number = call_id
    known = state.answers.get(caller)
    if known is None or known[0].number < number:
        return None
    if known[0].number > number:
        raise OSError(errno.ESTALE, "the caller has given this call up")
    return known[0]


def remember(state: State, answered: Answered) -> None:
    """A call that changed nothing needs no record on disk: repeating it later does no harm."""
    state.keep_answer(answered)
    if state.unwritten:
        state.unwritten.append(answered)


def forget_old(state: State) -> None:
    answers, oldest = state.answers, state.uptime - limits.REMEMBER_SECONDS
    while answers and (len(answers) > _CALLERS or next(iter(answers.values()))[1] < oldest):
        answers.popitem(last=False)
