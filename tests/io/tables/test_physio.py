"""Reading BIDS physiological recordings."""

from pathlib import Path

import numpy as np
import pytest
from helpers import write_json

from fmri_tcca import InputError
from fmri_tcca.io.images.timing import Timing
from fmri_tcca.io.tables.physio import read_recordings

FIELDS = {"SamplingFrequency": 50, "StartTime": -3, "Columns": ["trigger", "cardiac"]}


def read_text(tmp_path, text, image_start_s=0, **fields):
    path = tmp_path / "physio.tsv"
    path.write_bytes(text.encode())
    write_json(tmp_path / "physio.json", **{name: value for name, value in (FIELDS | fields).items() if value})
    return read_recordings([path], Timing(2, "sidecar", image_start_s))


@pytest.mark.parametrize(
    "text",
    [
        "0\t1.5\n0\tn/a\n1\t-2\n",
        "\ufeff0\t1.5\r\n0\tNaN\r\n1\t-2",
        "trigger\tcardiac\n0\t1.5\n0\t\n1\t-2e0\n",
        "0\t1.5\n\n1\t-2\n",
    ],
)
def test_file_variants_give_same_samples(tmp_path, text):
    (recording,) = read_text(tmp_path, text)
    assert (recording.channel, recording.sampling_hz, recording.start_s) == ("cardiac", 50, -3)
    np.testing.assert_array_equal(recording.values, [1.5, np.nan, -2])


@pytest.mark.parametrize(("image_start_s", "expected_start_s"), [(0.975, -3), (6, -9), (6.975, -9)])
def test_dropped_volumes_shift_recording(tmp_path, image_start_s, expected_start_s):
    assert read_text(tmp_path, "0\t1\n", image_start_s)[0].start_s == expected_start_s


@pytest.mark.parametrize(
    ("text", "fields", "message"),
    [
        ("0\t1\n0\t1,5\n", {}, "line 2: '1,5' is not a number"),
        ("0 1\n", {}, "1 tab-separated columns, but its sidecar lists 2"),
        ("", {}, "cannot be read as a recording"),
        ("0\t1\n", {"StartTime": None}, "requires StartTime"),
        ("0\t1\n", {"SamplingFrequency": "fast"}, "requires SamplingFrequency.*got 'fast'"),
        ("0\t1\n", {"Columns": None}, "requires Columns"),
        ("0\t1\n", {"Columns": ["x", "y"]}, "no column named cardiac or respiratory"),
    ],
)
def test_invalid_recording_rejected(tmp_path, text, fields, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, text, **fields)


def test_sidecar_inherited_from_dataset_root(tmp_path):
    write_json(tmp_path / "dataset_description.json")
    write_json(tmp_path / "task-rest_physio.json", **FIELDS | {"Columns": ["RESP"]})
    path = Path(tmp_path, "sub-1/func/sub-1_task-rest_physio.tsv")
    write_json(path.with_suffix(".json"), StartTime=-7)
    path.write_text("1\n2\n")
    (recording,) = read_recordings([path], Timing(2, "sidecar", 0))
    assert (recording.channel, recording.sampling_hz, recording.start_s) == ("respiratory", 50, -7)
