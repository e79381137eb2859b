"""The answer of examples/shuffle.py, worked out without splits or a shuffle."""

from collections import Counter


def expected_answer(shops, sales):
    regions = dict(line.split(",") for line in shops.split())
    totals = Counter()
    for line in sales.split():
        shop, product, cents = line.split(",")
        totals[f"{regions[shop]} {product}"] += int(cents)
    assert len(totals) == 140
    best = max(totals, key=totals.get)
    return f"140 totals add up to {totals.total()}; the largest is {best}, with {totals[best]}"
