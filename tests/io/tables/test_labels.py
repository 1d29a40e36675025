"""Label files with a multiline noise list or a leading directory line."""

import numpy as np
import pytest

from fmri_tcca.errors import InputError
from fmri_tcca.io.tables.labels import read_labels

COMPONENT_COUNT = 9


def read_noise_numbers(text, directory):
    """Write `text` to a label file in `directory`, and return the 1-based numbers of its noise components."""
    path = directory / "labels.txt"
    path.write_text(text)
    is_noise = read_labels(path, COMPONENT_COUNT)
    return (np.flatnonzero(is_noise) + 1).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "[2, 3,\n 5]",
        "2, 3\r\n5\r\n",
        "2-3\n5",
        "2\n3\n5",
        "[\n  2,\n  3,\n  5\n]",
        "a.ica\n[2,\n3, 5]",
        "a.ica\n1, Signal, False\n2, Movement, True\n[2, 3,\n5]",
    ],
)
def test_multiline_noise_list_read_completely(tmp_path, text):
    assert read_noise_numbers(text, tmp_path) == [2, 3, 5]


@pytest.mark.parametrize("directory_name", ["007", "2024-01-05", "1.ica", "."])
def test_numeric_directory_line_is_skipped(tmp_path, directory_name):
    assert read_noise_numbers(f"{directory_name}\n[2, 5]", tmp_path) == [2, 5]


@pytest.mark.parametrize(
    ("text", "expected_cause"),
    [
        ("[2, 3]\n[5]", "not among components"),
        ("2, 3\n[5]", "not among components"),
        ("2, Movement, True\n[5]", "disagrees with its row 2"),
    ],
)
def test_conflicting_first_line_is_rejected(tmp_path, text, expected_cause):
    """A first line that lists components must not be skipped as a directory line."""
    with pytest.raises(InputError, match=expected_cause):
        read_noise_numbers(text, tmp_path)
