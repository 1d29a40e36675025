"""Lists and files of volumes to censor."""

import numpy as np
import pytest

from fmri_tcca import InputError
from fmri_tcca.io.tables.censor_list import read_listed_volumes
from fmri_tcca.parameters import Inputs


def read_indices(value):
    return np.flatnonzero(read_listed_volumes(Inputs("", censor_volumes=value).censor_volumes, 6)).tolist()


@pytest.mark.parametrize("value", ["1,3-4", "4 3, 1", [1, 3, 4], np.array([1.0, 3, 4])])
def test_list_forms_agree(value):
    assert read_indices(value) == [1, 3, 4]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "1\n3-4\n", [1, 3, 4]),
        ("a.txt", "\ufeff1, 3, 4\r\n", [1, 3, 4]),
        ("a.txt", "# volumes\n1.0e+00\n3.0e+00\n", [1, 3]),
        ("a.tsv", "volume\n1\n3\n", [1, 3]),
        ("a.txt", "0\n1\n", [0, 1]),
        ("a.txt", "\n", []),
        ("a.1D", "1\n0\n1\n0\n0\n1\n", [1, 3, 4]),
        ("a.tsv", "dvars\tkeep\nn/a\t1\n2\t0\n1\t1\n1\t1\n1\t1\n1\t0\n", [1, 5]),
        ("a.txt", "0 0\n1 0\n0 0\n0 0\n0 1\n0 0\n", [1, 4]),
    ],
)
def test_file_forms(tmp_path, name, text, expected):
    (tmp_path / name).write_bytes(text.encode())
    assert read_indices(str(tmp_path / name)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n0\n1\n0\n0\n1\n", "programs differ"),
        ("1\n0\n1\n", "3 rows of 0 and 1 for 6 volumes"),
        ("2\n6\n", "lists volume 6; expected integers from 0 to 5"),
        ("0.25\n", "lists volume 0.25"),
        ("a\tb\n2\t3\n", "not a list of volumes"),
        ("2..4\n5\n", "not a list of volumes"),
        ("2..4\n", "not a list of volumes"),
    ],
)
def test_ambiguous_file_rejected(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_indices(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("value", "message"),
    [("4-2", "ascending"), ("0-99999999999", "end by"), ([-1], "volume -1"), (np.arange(6) > 3, "not a mask")],
)
def test_invalid_list_rejected(value, message):
    with pytest.raises(InputError, match=message):
        read_indices(value)
