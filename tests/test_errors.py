"""Option names in error messages."""

import pytest
from helpers import run_cli

import fmri_tcca


def test_error_names_parameter_or_flag(bold_path):
    with pytest.raises(fmri_tcca.InputError, match=r"^`dummy_scans` must be at least 0; got -1\.$"):
        fmri_tcca.denoise(bold_path, dummy_scans=-1)
    output = run_cli("denoise", bold_path, "out.nii", "--dummy-scans", -1, status=3)
    assert "Error: --dummy-scans must be at least 0; got -1." in output
