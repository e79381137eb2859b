from fractions import Fraction

import pytest

from crail.wire.quantities import format_size, parse_quantity, parse_size


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1000m", 1),
        ("100m", Fraction(1, 10)),
        ("3060164198400m", Fraction("2.85") * 2**30),
        ("2.85Gi", Fraction("2.85") * 2**30),
        ("1e3", 1000),
        ("1E-3", Fraction(1, 1000)),
        ("1E", 10**18),
        ("+.5k", 500),
        ("5.", 5),
        ("250n", Fraction(250, 10**9)),
        (2, 2),
    ],
)
def test_quantities_are_exact(text, value):
    assert parse_quantity(text) == value


@pytest.mark.parametrize("text", ["", "Gi", "1K", "4GiB", "1 Gi", "1e", "1e99999", "1\n"])
def test_what_kubernetes_refuses_is_no_quantity(text):
    with pytest.raises(ValueError, match="not a Kubernetes quantity"):
        parse_quantity(text)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4Gi", 4 << 30),
        ("4GiB", 4 << 30),
        (" 4 gib\n", 4 << 30),
        ("4g", 4 * 10**9),
        ("512m", 512 * 10**6),
        ("1.5Gi", 3 << 29),
        ("100B", 100),
        (4096, 4096),
        (1.5e9, 15 * 10**8),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "lots", "-1Gi", "4Gx", "1,5Gi", "4i", "1.5", "1.024", None, True]
)
def test_a_bad_size_is_quoted_in_the_error(text):
    with pytest.raises(ValueError, match=f"{text!r} is not a size"):
        parse_size(text)


def test_sizes_print_to_one_decimal():
    assert [format_size(n) for n in (0, 1023, 4096, 3 << 29)] == ["0", "1023", "4Ki", "1.5Gi"]
