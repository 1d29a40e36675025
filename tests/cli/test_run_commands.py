"""Output files and terminal summary of the commands that process one run."""

from pathlib import Path

import numpy as np
from helpers import get_data, run_cli

from fmri_tcca.cli.formatting import TITLE_WIDTH

DOCUMENTED_FILENAMES = {
    "out.nii.gz",
    "out.json",
    "out_components.nii.gz",
    "out_confounds.json",
    "out_confounds.tsv",
    "out_edits.json",
    "out_mask.nii.gz",
    "out_metrics.tsv",
    "out_mixing.tsv",
}


def test_denoise_writes_files_and_summary(bold_path, small_result):
    output = run_cli("denoise", bold_path, "out.nii.gz")
    assert {path.name for path in Path().glob("out*")} == DOCUMENTED_FILENAMES
    np.testing.assert_array_equal(get_data(Path("out.nii.gz")), get_data(small_result.cleaned))
    np.testing.assert_array_equal(np.loadtxt("out_mixing.tsv", np.float32, skiprows=1), small_result.mixing)

    titles = [line[:TITLE_WIDTH].rstrip() for line in output.splitlines()]
    assert titles == ["Input", "Noise removed", "Local noise", "Variance removed", "DOF removed", "Output"]
    noise_count = sum(small_result.sidecar["Artefacts"].values())
    assert f"{'Noise removed':{TITLE_WIDTH}}{noise_count} of" in output
    assert run_cli("denoise", bold_path, "quiet.nii", "--quiet") == ""
