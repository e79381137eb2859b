"""Runs a function in ranks that are forked, so that none has to import torch anew."""

import contextlib
import datetime
import multiprocessing
import os
import tempfile
import traceback

import torch
import torch.distributed as dist

_FORK = multiprocessing.get_context("fork")


def run_ranks(size, work, distributed=True):
    """What `work(rank)` returned in each rank: an exception if it raised, and None if it died."""
    with tempfile.TemporaryDirectory() as scratch:
        meeting = f"file://{scratch}/meeting" if distributed else None
        ranks = [_start(rank, size, work, meeting) for rank in range(size)]
        try:
            return [_outcome(*rank) for rank in ranks]
        finally:
            for process, _ in ranks:
                process.kill()
                process.join()


def die():
    os.kill(os.getpid(), 9)


def _start(rank, size, work, meeting):
    def main():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        if meeting:
            dist.init_process_group("gloo", meeting, datetime.timedelta(seconds=60), size, rank)
        try:
            theirs.send(work(rank))
        except BaseException as error:
            traceback.print_exc()
            theirs.send(error)
        # A rank that ended now would break the connections of those that are still at work.
        theirs.poll(120)

    ours, theirs = _FORK.Pipe()
    process = _FORK.Process(target=main)
    process.start()
    theirs.close()
    return process, ours


def _outcome(process, pipe):
    # Its workers have copies of the pipe, so that does not end with it.
    while not pipe.poll(0.05):
        if not process.is_alive():
            return None
    with contextlib.suppress(EOFError):
        return pipe.recv()
