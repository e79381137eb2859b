"""Where a CSV file is cut, against where Python's `csv` finds its records to end."""

import csv
import io
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crail.client.core.splits import csv as scanning
from crail.endpoints.blocking import run

PIECES = [
    "a",
    "bb",
    ",",
    ";",
    " ",
    '"',
    '"',
    '""',
    ',"',
    '",',
    '"\n',
    "\n",
    "\n",
    "\r\n",
    "\r",
    "\\",
]


def scan(data, size, delimiter=b"\n"):
    """The header's size, the cuts, and how many bytes were read to find them."""

    async def pread(count, offset):
        read.append(len(part := data[offset : offset + max(0, count)]))
        return part

    read = []
    scanner = scanning.CsvScanner(pread, len(data), data[: 64 << 10], b",", delimiter)
    return run(scanner.header_size()), run(scanner.cuts(size)), sum(read)


def record_ends(text, **dialect):
    lines = io.StringIO(text, newline="").readlines()
    ends = list(itertools.accumulate(map(len, lines)))
    reader = csv.reader(lines, **dialect)
    return {ends[reader.line_num - 1] for _ in reader}


@settings(max_examples=500, deadline=None)
@given(
    text=st.lists(st.sampled_from(PIECES), min_size=1, max_size=80).map("".join),
    size=st.integers(1, 40),
    window=st.integers(4, 16),
    delimiter=st.sampled_from([b"\n", b"\r\n", b"\r"]),
)
def test_no_record_is_cut_whatever_the_separator(text, size, window, delimiter):
    expected = scan(text.encode(), size, delimiter)[:2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanning, "_FIRST_WINDOW", window)
        patch.setattr(scanning, "_LOOK_BACK", window)
        header_size, cuts, _ = scan(text.encode(), size, delimiter)
    assert (header_size, cuts) == expected
    assert cuts == sorted(set(cuts))
    for separator in ",", *({";"} & set(text)):
        assert set(cuts) <= record_ends(text, delimiter=separator)


FIELDS = st.lists(st.sampled_from(PIECES), max_size=3).map("".join)


@settings(max_examples=300, deadline=None)
@given(
    header=st.lists(FIELDS, min_size=2, max_size=3),
    separator=st.sampled_from(",;"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_the_header_is_one_record_whatever_it_holds(header, separator, quoting):
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting)
    size = writer.writerow(header)
    writer.writerows([["1", "2"], ["3", "a,b;c"]] * 5)
    header_size, cuts, _ = scan(text.getvalue().encode(), 10)
    assert header_size == size or not cuts


@pytest.mark.parametrize("header", [b'id,"a, b;"\n', b'id;"a;b,"\n', b'id,"C:\\"\n'])
def test_a_header_that_another_dialect_leaves_open_takes_no_rows(header):
    rows = b'1,2\n3,"a,b"\n'.replace(b",", header[2:3])
    header_size, cuts, _ = scan(header + rows * 50, 100)
    assert (header_size, len(cuts)) == (len(header), 6)


@pytest.mark.parametrize(
    "row", [b'1,"say \\"a\nb\\" now",2\n', b'1, "a\nb", 2\n', b'1|"a\nb"|2\n', b'5" nail,"a\nb"\n']
)
def test_other_dialects_are_cut_between_their_records_too(row):
    assert scan(row * 50, 7)[1] == [len(row) * n for n in range(1, 50)]


def test_a_quoted_field_that_is_longer_than_any_window_stays_whole():
    data = b'a,b\n1,"' + b"2,3\n" * (3 << 20) + b'"\n4,5\n'
    assert scan(data, 1 << 20)[1] == [len(data) - 4]


@pytest.mark.parametrize(("row", "share"), [(b'1,"a\nb",2\n', 0.1), (b"1,abcde,2\n", 1.1)])
def test_a_file_is_read_about_once_at_most_and_far_less_if_it_has_quotes(row, share):
    data = row * (1 << 20)
    _, cuts, read = scan(data, 2_000_000)
    assert cuts == list(range(2_000_000, len(data), 2_000_000))
    assert read < share * len(data)
