"""Disturbs an operation at each of its steps in turn, as a signal or a fork could."""

import os
import signal
import traceback


def succeeds_in_child(work):
    """Runs `work` in a forked child, which is killed if it hangs."""
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            work()
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0
