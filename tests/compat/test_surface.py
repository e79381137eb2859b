from tests.compat.surface import PINNED, surface


def test_the_public_surface_is_as_pinned():
    pinned, present = set(PINNED.read_text().splitlines()), set(surface())
    assert sorted(pinned - present) == [], "programs written against a release rely on these"
    assert sorted(present - pinned) == [], "if these are for good: python -m tests.compat.surface"
