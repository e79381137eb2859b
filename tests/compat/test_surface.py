from tests.compat.surface import PINNED, surface


def test_the_public_surface_is_as_pinned():
    pinned, present = set(PINNED.read_text().splitlines()), set(surface())
    assert sorted(pinned - present) == [], "users rely on these: keep them, and in the manual too"
    assert sorted(present - pinned) == [], "to pin these for good: python -m tests.compat.surface"
