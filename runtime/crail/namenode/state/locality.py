"""On which hosts the bytes at or beneath a path lie. Nothing here changes the state.

Pods wait for the answer, and a walk over a million files takes seconds. So the tree is read a level
at a time, and a level that is too wide is sampled: each entry that is picked then stands for those
that were passed over. Blocks are sampled in the same way. A smaller tree is counted exactly.
"""

import math
import random
from collections import defaultdict
from collections.abc import Generator, Iterator

from crail.namenode.state.core import State
from crail.namenode.state.lookups import existing
from crail.namenode.state.nodes import Directory, File, Node
from crail.wire.blocks import unpack_block
from crail.wire.status import Locality

# About how many entries are looked at, and how many blocks.
SAMPLE = 20_000
_LEAST_PER_LEVEL = 100
_WORK_AT_ONCE = 1000
# Passing over an entry takes this many times less than looking at one.
_SKIPS_PER_LOOK = 50


def locality(state: State, path: str) -> Iterator[Locality | None]:
    """Yields None after each few milliseconds of work, and the answer at the end."""
    # A fixed seed gives the same answer for the same tree. Taking every nth entry would not do,
    # since files that were written in turn to n hosts would all seem to be on one.
    chance = random.Random(0)
    files = yield from _sample_files(existing(state, path), chance)
    fraction = min(1, SAMPLE / max(1, sum(len(file.blocks) for file, _ in files)))
    held: defaultdict[str, float] = defaultdict(float)
    total, work = 0.0, 0
    for file, weight in files:
        count = len(file.blocks)
        picked = math.ceil(count * fraction)
        for index in chance.sample(range(count), picked):
            block = unpack_block(file.blocks[index])
            size = block.size * weight * count / picked
            total += size if block.copies else 0
            # A member may have been forgotten during a pause.
            members = (state.pool.members.get(copy.member) for copy in block.copies)
            for host in {m.registration.location for m in members if m and m.online}:
                held[host] += size
            if (work := work + 1) % _WORK_AT_ONCE == 0:
                yield None
    yield Locality(round(total), {host: round(size) for host, size in held.items()})


def _sample_files(
    top: Node, chance: random.Random
) -> Generator[None, None, list[tuple[File, float]]]:
    """Files that have blocks, each with the number of files that it stands for."""
    files: list[tuple[File, float]] = []
    level, weight, budget, work = [top], 1.0, 2 * SAMPLE, 0
    while level:
        parts: list[dict[str, Node]] = []
        for node in level:
            if isinstance(node, Directory):
                parts += node.entries.parts
            elif node.blocks:
                files.append((node, weight))
            if (work := work + 1) >= _WORK_AT_ONCE:
                work = 0
                yield None
        # A level may use half of what is left, so that a deep tree has a bound too.
        fraction = min(1, max(budget // 2, _LEAST_PER_LEVEL) / max(1, sum(map(len, parts))))
        level, weight = [], weight / fraction
        for part in parts:
            # Rounding up or down by chance gives small directories their share.
            if picked := min(int(len(part) * fraction + chance.random()), len(part)):
                level += chance.sample(list(part.values()), picked)
            if (work := work + 1 + picked + len(part) // _SKIPS_PER_LOOK) >= _WORK_AT_ONCE:
                work = 0
                yield None
        budget -= len(level)
    return files
