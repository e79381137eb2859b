"""A map and shuffle job: adds up sales by region and product.

Start as many copies as you like, at any time, and kill any of them. Each prints the answer.

    crail local -- sh -c 'python examples/shuffle.py & python examples/shuffle.py; wait'
"""

import contextlib
import json
import os
import random
import sys
import time
import zlib
from collections import Counter

import crail

INPUTS, SHOPS, REDUCERS = 8, 500, 4
LEASE = 3  # Seconds until a dead worker's split goes to another.
PAUSE = float(os.environ.get("PAUSE", 0))  # Slows each split, to leave time to kill a worker.


def generate_input(fs):
    """Every worker makes the same bytes, and the first to finish a file publishes it."""
    files = {"/sales/shops": "".join(f"{shop},region{shop % 7}\n" for shop in range(SHOPS))}
    for day in range(INPUTS):
        pick = random.Random(day).randrange
        sales = (f"{pick(SHOPS)},product{pick(20)},{pick(1000)}\n" for _ in range(10_000))
        files[f"/sales/days/{day}"] = "".join(sales)
    files |= {f"/sales/reducers/{number}": str(number) for number in range(REDUCERS)}
    for path, text in files.items():
        with contextlib.suppress(FileExistsError), fs.open(path, "xb") as file:
            file.write(text.encode())


def rows(data):
    return (line.split(",") for line in data.decode().splitlines())


def load_regions(fs):
    fs.create_splits("shops", ["/sales/shops"], mode="broadcast")
    regions = {}
    for split in fs.splits("shops"):
        with split:
            regions.update(rows(split.read()))
    return regions


def map_sales(fs, regions):
    """Returns once every split is done, by whichever worker."""
    fs.create_splits("map", ["/sales/days"], "32Ki", mode="local", delimiter=b"\n", lease=LEASE)
    for split in fs.splits("map"):
        with split:
            print(f"mapping split {split.index}", file=sys.stderr)
            time.sleep(PAUSE)
            parts = [bytearray() for _ in range(REDUCERS)]
            for shop, product, cents in rows(split.read()):
                key = f"{regions[shop]} {product}"
                parts[zlib.crc32(key.encode()) % REDUCERS] += f"{key},{cents}\n".encode()
            # Parts are named after their split, so mapping it twice only overwrites them.
            fs.put_many({f"/sales/parts/{n}/{split.index}": part for n, part in enumerate(parts)})


def reduce_sales(fs):
    fs.create_splits("reduce", ["/sales/reducers"], mode="queue", lease=LEASE)
    for split in fs.splits("reduce"):
        with split:
            number, totals = int(split.read()), Counter()
            with fs.open_bag(f"/sales/parts/{number}") as bag:
                for key, cents in rows(bag.read()):
                    totals[key] += int(cents)
            fs.put(f"/sales/totals/{number}", json.dumps(totals).encode())


def main():
    fs = crail.connect()
    generate_input(fs)
    if "--input-only" in sys.argv:
        return
    map_sales(fs, load_regions(fs))
    reduce_sales(fs)
    totals = Counter()
    for data in fs.get_many([f"/sales/totals/{number}" for number in range(REDUCERS)]):
        totals.update(json.loads(data))
    best, cents = totals.most_common(1)[0]
    print(f"{len(totals)} totals add up to {totals.total()}; the largest is {best}, with {cents}")


if __name__ == "__main__":
    main()
