"""BIDS timing fields in the output sidecar."""

from pathlib import Path

import pytest
from helpers import write_json

import fmri_tcca

TIMING_FIELDS = {"VolumeTiming", "FrameAcquisitionDuration", "AcquisitionDuration", "DelayTime", "RepetitionTime"}
VOLUME_ONSETS_S = list(range(0, 144, 2))


@pytest.mark.parametrize(
    ("input_metadata", "expected_fields"),
    [
        ({"VolumeTiming": VOLUME_ONSETS_S, "FrameAcquisitionDuration": 1.2}, {"DelayTime": 0.8}),
        ({"VolumeTiming": VOLUME_ONSETS_S, "AcquisitionDuration": 1.2}, {"DelayTime": 0.8}),
        ({"RepetitionTime": 2, "FrameAcquisitionDuration": 2}, {}),
        ({"RepetitionTime": 2, "AcquisitionDuration": 144}, {"AcquisitionDuration": 144}),
    ],
)
def test_sidecar_omits_mutually_exclusive_timing_fields(bold_path, input_metadata, expected_fields):
    write_json(Path("in.json"), **input_metadata)
    sidecar = fmri_tcca.denoise(bold_path).sidecar
    timing_fields = {name: sidecar[name] for name in TIMING_FIELDS & sidecar.keys()}
    assert timing_fields == {"RepetitionTime": 2} | expected_fields
