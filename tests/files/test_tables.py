import contextlib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import multigpu as mg
from tests.support import random

CLEAN = "150.0,-0.25,3\n4,0.5,6\n"
EXPECTED = [[150, -0.25, 3], [4, 0.5, 6]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read(folder, data, name="a.csv", **options):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return mg.load(folder / name, **options).tolist()


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.TXT"])
@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.replace(",", mark) for mark in (",", ";", "\t", " ", "  \t ", ", ", " ; ", ",\t")),
        *(GERMAN.replace(";", mark) for mark in (";", "\t", " ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", "\n\n ", ",\n", "\n,,\n")),
        CLEAN.rstrip(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("Größe;b;c\n" + GERMAN).encode("cp1252"),
        "sep=;\n" + GERMAN,
        "Stiffness; run of 2024, final\n\nx1,x2,x3\n" + CLEAN,
        'Report 7,,\n"a, in m","b",c\n' + CLEAN,
        "Matrix 3\n" + CLEAN.replace(",", " "),
        "# 1,2,3\n% 4\n" + CLEAN + "# the end\n",
        '"150,0","-0,25",3\n"4","0,5", "6" \n',
        ",a,b,c\nfirst,150,-.25,3\nsecond,4,.5,6\n",
        ",a,b,c,\n0,150,-.25,3,\n1,4,.5,6,\n",
        ",,a,b,c\n,0,150,-.25,3\n,1,4,.5,6\n",
        ",a,a,b\n,x,y,z\nrun,,,\n3,150,-.25,3\n7,4,.5,6\n",
        ",Force,Force\ntime,x,y\n" + CLEAN,
        '"V1" "V2" "V3"\n"3" 150 -0.25 3\n"7" 4 0.5 6\n',
        "Matrix of size 2 x 3\n" + CLEAN.replace(",", " "),
        "# Created by Octave 9\n# name: A\n# type: matrix\n" + CLEAN.replace(",", " "),
        "#x,y,z\n#1,2,3\n" + CLEAN + "#end\n",
        ",,,\n,150,-.25,3,,\n,4,.5,6,,\n",
        CLEAN.replace("150.0", "+1.5D+02").replace("-", "\N{MINUS SIGN}"),
        GERMAN.replace("150,0", "1,5E+02"),
    ],
)
def test_the_same_matrix_however_it_was_saved(tmp_path, data, name):
    assert read(tmp_path, data, name) == EXPECTED


@pytest.mark.parametrize(
    "data",
    [
        "1+2j,-3.5i\n4,1e2-1e-1j",
        " (1.0+2.0j)  (0.0+-3.5j)\n (4+0j) (100-0.1j)",
        "1 + 2i   0 - 3.5i\n4 + 0i   100 - 0.1i",
        "(1.0,2.0) (0.0,-3.5D0)\n( 4. , 0. ) (1.D2,-.1)",
        "1+2i;-3,5i\n4;100-0,1i",
    ],
)
def test_complex_entries(tmp_path, data):
    assert read(tmp_path, data) == [[1 + 2j, -3.5j], [4, 100 - 0.1j]]


@pytest.mark.parametrize(
    "data", ['"x"\n"1" 1.5\n"2" 2.5', "sep=;\n1,5\n2,5", "Vector b (n = 2)\n1.5\n#7\n2.5"]
)
def test_one_column(tmp_path, data):
    assert read(tmp_path, data) == [[1.5], [2.5]]


@pytest.mark.parametrize(
    "data", ['Title\n"1,0",2\n"3,0",4', '"Title"\n"1",2.0\n3,4', "Title\n\n1,2\n3,4"]
)
def test_a_title_costs_no_column(tmp_path, data):
    assert read(tmp_path, data) == [[1, 2], [3, 4]]


@pytest.mark.parametrize("columns", [1, 2, 4])
def test_what_pandas_writes(tmp_path, columns):
    x = random((3, columns))
    for options in ({}, {"sep": ";", "decimal": ","}, {"sep": "\t"}):
        assert read(tmp_path, pd.DataFrame(x).to_csv(**options)) == x.tolist()
    with pytest.raises(mg.FormatError, match="line 1: it may be a header"):
        read(tmp_path, pd.DataFrame(x).to_csv(index=False))


@pytest.mark.parametrize(
    ("name", "data", "with_points", "with_commas"),
    [
        ("a.txt", "1,5\n2,25", [[1, 5], [2, 25]], [[1.5], [2.25]]),
        ("a.tsv", "1,500.5", [[1, 500.5]], None),
        ("a.csv", "1,5\n2,05", [[1, 5], [2, 5]], [[1.5], [2.05]]),
        ("a.csv", "Load\n1,5\n2,25", [[1, 5], [2, 25]], [[1.5], [2.25]]),
        ("a.csv", "a,b\n1,5,2,25", [[1, 5, 2, 25]], None),
        ("a.csv", "1,5E+02", [[1, 500]], [[150]]),
        ("a.csv", "1,5\n2", None, [[1.5], [2]]),
        ("a.csv", "1,234;5", None, [[1.234, 5]]),
        ("a.csv", "1.234;5", [[1.234, 5]], None),
        ("a.csv", '"1,234",5', None, [[1.234, 5]]),
    ],
)
def test_what_has_two_readings_needs_its_decimal_mark(
    tmp_path, name, data, with_points, with_commas
):
    with pytest.raises(mg.FormatError, match=r"line \d: .*decimal=','"):
        read(tmp_path, data, name)
    for decimal, expected in (".", with_points), (",", with_commas):
        with contextlib.nullcontext() if expected else pytest.raises(mg.FormatError):
            assert read(tmp_path, data, name, decimal=decimal) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "line 1: .*no numbers"),
        ("a,b\n", "line 1: expected numbers"),
        ("1,2,3\n4,5\n", "line 2: it has 2 cells, but line 1 has 3"),
        ("2 3\n1 2 3\n4 5 6\n", "line 2: it has 3 cells"),
        ("a,b,c\n1,2,\n4,5,\n", "line 2: the column 'c' is empty"),
        ("1\n# two\n2\n\n4\n", "line 4: .*may be a missing number"),
        ("1,500.5\t2\n", "line 1: .*thousands"),
        ('b\n""\n2\n', "line 2: cell 1 is empty"),
        ("1,,3\n4,5,6\n", "line 1: cell 2 is empty"),
        ("\t2\t3\n4\t5\t6\n", "line 1: cell 1 is empty"),
        ("1\t\t3\n\t5\t6\n", "line 1: cell 2 is empty"),
        ("1,two,three\n" + CLEAN, "line 1: cell 2, 'two', is not a number"),
        ("one,two,3\n" + CLEAN, "line 1: cell 1"),
        ("1kg,2kg,3kg\n" + CLEAN, "line 1: cell 1"),
        ("NA,NA,NA\n" + CLEAN, "line 1: cell 1"),
        ("A = 1 2 3\n4 5 6\n", "line 2"),
        ("i,j\n1,2i\n", "line 1: a header, or numbers"),
        (CLEAN + "#DIV/0!,1,2\n", "line 3: cell 1"),
        (CLEAN + "#N/A,1,2\n", "line 3: cell 1"),
        (CLEAN + "a,b,c\n" + CLEAN, "line 3: cell 1"),
        *(
            (f"1;2\n{fault};3\n4;5\n", "line 2: cell 1")
            for fault in ("#¡DIV/0!", "#¿NOMBRE?", "#N/D", "#VALEUR !", "#HIÁNYZIK", "#####")
        ),
        *((f"1\n{fault}\n2\n", "line 2: cell 1") for fault in ("#N/D", "#YOK", "#####")),
        *((f"{fault}\n1\n", "line 1: cell 1") for fault in ("Err:502", "-nan(ind)", "missing")),
        ("a b\n1 5 6\n2 7 8\n", "line 2: .*row's number"),
        ("a\tb\n3\t5\t6\n", "line 2: .*row's number"),
        ("     a\n0  1.5\n1  3.0\n2  4.0\n", "line 2: .*row's number"),
        (",Title\n5,2\n3,4\n", "line 1: .*may hold labels"),
        (",,a,b\n0,0,1.5,2\n0,1,3,4\n", "line 1: .*may hold labels"),
        (",0,1\n3,4,5\n6,7,8\n", "line 1: cell 1 is empty"),
        ("# Created by Octave\n# type: diagonal matrix\n1\n1\n", "line 2: expected one full"),
        ("# Created by Octave\n" + "# type: matrix\n1 2\n" * 2, "line 4: expected one full"),
        ('1,"2\n3,4\n', "line 1: its quotes"),
        ("1.234,5;2\n", "line 1: .*thousands"),
        ("1 234;2\n", "line 1: cell 1"),
        ("1_0,2\n", "line 1: cell 1"),
        ("(1.5),2\n", "line 1: cell 1"),
        ("1e999,2\n", "line 1: .*range"),
    ],
)
def test_faults_are_named_with_their_line(tmp_path, data, message):
    with pytest.raises(mg.FormatError, match=rf"a\.csv, {message}"):
        read(tmp_path, data)


def test_integers_of_any_size_are_exact(tmp_path):
    x = [[10**5000 + 1, -3], [2**53 + 1, 0]]
    mg.save(tmp_path / "x.csv", x)
    assert mg.load(tmp_path / "x.csv", exact=True).tolist() == x
    assert read(tmp_path, "2,0;1,5e30\n", exact=True) == [[2, 15 * 10**29]]
    for cell in ("0.5", "nan", "inf", "1j", "1.00000000000000000001", "1e" + "9" * 30):
        with pytest.raises(mg.FormatError, match="line 2: expected a whole number"):
            read(tmp_path, f"1 2\n3 {cell}\n", exact=True)


WORDS = [*'0127,,;;..\t\t  \n\n\n\r"()+-edij#%\0\xa0٣', "nan", "inf", "000", "abc", "1e999", "1.5"]
TEXT = st.lists(st.sampled_from(WORDS), max_size=30).map(lambda words: "".join(words).encode())


@settings(max_examples=400)
@given(TEXT | st.binary(), st.sampled_from([None, ".", ","]), st.booleans())
def test_any_bytes_give_a_matrix_or_a_format_error(tmp_path, data, decimal, exact):
    try:
        matrix = read(tmp_path, data, decimal=decimal, exact=exact)
    except mg.FormatError as error:
        assert "a.csv" in str(error)
    else:
        assert np.array(matrix, object).ndim == 2


@settings(max_examples=300)
@given(st.integers(2, 4), st.sampled_from(",;\t "), st.integers(0, 99), st.sampled_from("xO$?-. "))
def test_no_slip_of_one_key_drops_a_row(tmp_path, columns, delimiter, where, key):
    text = "\n".join(delimiter.join(f"{v:.2f}" for v in row) for row in random((3, columns)))
    where %= len(text)
    with contextlib.suppress(mg.FormatError):
        assert np.shape(read(tmp_path, text[:where] + key + text[where:])) == (3, columns)
