"""Validation of the declared options, and their availability in every interface."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import make_motion_columns, run_cli, write_table

import fmri_tcca
from fmri_tcca.options import get_declared_options
from fmri_tcca.parameters import Settings

NON_DEFAULT_SETTINGS = {
    "tr": 2.1,
    "dummy_scans": 1,
    "run_starts": [0],
    "assume_bold": True,
    "method": "spatial",
    "components": 7,
    "keep_kinds": ["gain"],
    "keep_trend": True,
    "high_pass": 90,
    "low_pass": 0.2,
    "global_signal": True,
    "censor": 50,
    "censor_dvars": 5,
    "censor_padding": 1,
    "motion_filter": [12, 16],
    "min_duration": 60,
    "head_radius": 35,
    "confound_columns": ["trans_x"],
    "thermal": True,
    "thermal_strength": 0.5,
}


def to_cli_arguments(settings):
    """Return the flags and values that are equivalent to the keyword arguments `settings`."""
    arguments = []
    for name, value in settings.items():
        arguments.append(f"--{name.replace('_', '-')}")
        if value is not True:
            arguments.extend(np.ravel(value))
    return arguments


def test_every_interface_records_all_settings(small_simulation, bold_path, monkeypatch):
    monkeypatch.setenv("NO_ET", "1")  # disables Nipype's online version check
    from fmri_tcca.nipype import Denoise

    assert NON_DEFAULT_SETTINGS.keys() == get_declared_options(Settings, "timing", "cleaning").keys()
    for function in (fmri_tcca.denoise, fmri_tcca.audit, fmri_tcca.batch, fmri_tcca.bids):
        assert NON_DEFAULT_SETTINGS.keys() <= inspect.signature(function).parameters.keys()

    confounds_path = write_table(Path("confounds.tsv").absolute(), make_motion_columns(small_simulation.motion))
    run_cli("denoise", bold_path, "cli.nii", "--confounds", confounds_path, *to_cli_arguments(NON_DEFAULT_SETTINGS))
    fmri_tcca.denoise(bold_path, "api.nii", confounds=confounds_path, **NON_DEFAULT_SETTINGS)
    fmri_tcca.batch(bold_path, ".", confounds=confounds_path, **NON_DEFAULT_SETTINGS)
    Denoise(in_file=bold_path, out_file="nipype.nii", confounds=confounds_path, **NON_DEFAULT_SETTINGS).run()
    for stem in ("cli", "api", "in_desc-tcca_bold", "nipype"):
        recorded_settings = json.loads(Path(f"{stem}.json").read_text())["Settings"]
        assert NON_DEFAULT_SETTINGS.items() <= recorded_settings.items()


def test_empty_sequence_rejected_unless_optional(small_simulation):
    with pytest.raises(fmri_tcca.InputError, match="`lag` must contain at least one value"):
        fmri_tcca.decompose(small_simulation.bold, lag=[])
    with pytest.raises(fmri_tcca.InputError, match="`shape` must have 3 values"):
        fmri_tcca.simulate(shape=())
    assert Settings(run_starts=[]).run_starts is None
