"""Splits of files as people have them. tests/unit/store/test_csv.py tries random ones."""

import bz2
import csv
import gzip
import io
import lzma

import pytest

from tests.data import MIB, noise

HEADER = ["id", 'the "long"\nnote', "città"]
ROWS = [[str(n), f"line\nand line {n}\n" if n % 3 else 'a "b", c; d', ""] for n in range(300)]


def saved(encoding="utf-8", **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([HEADER, *ROWS])
    return text.getvalue().encode(encoding)


def parsed(data, encoding, delimiter):
    return list(csv.reader(io.StringIO(data.decode(encoding), newline=""), delimiter=delimiter))


@pytest.fixture
def cut(calm_cluster, home):
    def cut(name, data, size=500, delimiter=b"\n"):
        fs.put(f"{home}/{name}", data)
        fs.create_splits(home, home, size, "queue", delimiter)
        splits = list(fs.splits(home))
        fs.remove_splits(home)
        return splits

    with calm_cluster.connect() as fs:
        yield cut


FORMS = {
    "crlf.csv": (saved(), "utf-8", ","),
    "lf.CSV": (saved(lineterminator="\n"), "utf-8", ","),
    "bom.csv": (saved("utf-8-sig", quoting=csv.QUOTE_ALL), "utf-8-sig", ","),
    "mac.csv": (saved("mac-roman", lineterminator="\r", quoting=csv.QUOTE_ALL), "mac-roman", ","),
    "semicolons.csv": (saved("cp1252", delimiter=";"), "cp1252", ";"),
    "tabs.tsv": (saved(delimiter="\t"), "utf-8", "\t"),
    "no-last-newline.csv": (saved()[:-2], "utf-8", ","),
    "stray-quotes.csv": (saved().replace(b"\r\n7", b'\r\n7"'), "utf-8", ","),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_split_of_a_csv_file_is_a_table_with_its_header(cut, name):
    data, *form = FORMS[name]
    tables = [parsed(split.header + split.read(), *form) for split in cut(name, data)]
    assert len(tables) >= len(data) // 500
    assert all(table[0] == HEADER for table in tables)
    assert [row for table in tables for row in table[1:]] == parsed(data, *form)[1:]


def test_the_header_includes_a_line_that_names_the_separator(cut):
    splits = cut("excel.csv", b"sep=;\r\na;b\r\n" + b"1;2\r\n" * 200)
    assert [split.header for split in splits] == [b"", b"sep=;\r\na;b\r\n", b"sep=;\r\na;b\r\n"]


WHOLE = {
    "day.csv.gz": gzip.compress(saved()),
    "gzip-by-another-name.csv": gzip.compress(saved()),
    "day.bz2": bz2.compress(saved()),
    "day.xz": lzma.compress(saved()),
    "day.snappy": noise(5000),
    "unicode.txt": saved("utf-16", delimiter="\t"),
    "little.csv": saved("utf-16-le"),
    "big.csv": saved("utf-16-be"),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_that_cannot_be_cut_by_bytes_is_one_split(cut, name):
    assert [(s.header, s.read()) for s in cut(name, WHOLE[name], size=100)] == [(b"", WHOLE[name])]


def test_splits_inside_one_long_record_do_not_each_read_all_of_it(cut):
    splits = cut("line.txt", b"x" * (4 * MIB), size="64Ki")
    assert [split.size for split in splits] == [4 * MIB] + [0] * 63
    assert sum(splits[0]._consumer.driver.moved.values()) < 5 * 4 * MIB
