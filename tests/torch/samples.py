"""Sets of numbered samples, and a trainer's view of them."""

import itertools


def numbers(split):
    return map(int, split.read().split())


def create(fs, home, sizes, **options):
    """A set named as `home`, with a split of each size. Returns all its samples, in order."""
    counter = itertools.count()
    texts = (b" ".join(b"%d" % next(counter) for _ in range(size)) for size in sizes)
    fs.put_many({f"{home}/data/{n:04}": text for n, text in enumerate(texts)})
    fs.create_splits(home, f"{home}/data", **options)
    return list(range(sum(sizes)))


def take(batches, most=None):
    return [int(sample) for batch in itertools.islice(batches, most) for sample in batch]
