import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbudget import GiB, InputError, MiB, format_size, parse_size


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("24GiB", 24 * GiB),
        ("24 gib", 24 * GiB),
        ("24Gi", 24 * GiB),
        ("24 gb", 24 * 10**9),
        ("1.5G", 3 * GiB // 2),
        ("1.5g", 15 * 10**8),
        (" 512\N{NO-BREAK SPACE}MiB\n", 512 * MiB),
        (".5GiB", GiB // 2),
        ("1e9", 10**9),
        ("1_000_000", 10**6),
        ("4,294,967,296 bytes", 4 * GiB),
        ("0", 0),
    ],
)
def test_sizes_are_read_as_people_type_them(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("-1GiB", "negative"),
        ("1,5GiB", "comma"),
        ("1,024", "comma"),
        ("1.5", "add a unit"),
        ("nan", "not a size"),
        ("", "not a size"),
        ("24 gigs", "such as 24GiB"),
        ("9999TiB", "limit"),
    ],
)
def test_a_bad_size_names_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_size(text)


@given(st.integers(0, 1 << 49))
def test_a_shown_size_reads_back_to_within_its_rounding(nbytes):
    assert parse_size(format_size(nbytes)) == pytest.approx(nbytes, rel=0.006, abs=1)
