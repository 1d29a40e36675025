"""Tests of the status that the group table reports for each run."""

import json
from pathlib import Path

import pandas as pd
from helpers import run_cli, save_image

import fmri_tcca

# Each run is named after the state that the test puts it in. The names are sorted, as are the shards and table rows.
EXPECTED_STATUSES = {
    "edited": "edited",
    "failed": "failed",
    "missing": "failed",
    "reformatted": "done",
    "truncated": "failed",
    "unprocessed": "pending",
    "warned": "warned",
    "withlabels": "pending",
}


def test_group_reports_every_run_status(small_simulation, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    input_paths = [f"{name}.nii" for name in EXPECTED_STATUSES]
    stems = {name: f"out/{name}_desc-tcca_bold" for name in EXPECTED_STATUSES}
    for name in EXPECTED_STATUSES.keys() - {"failed", "warned"}:
        save_image(small_simulation.bold, Path(f"{name}.nii"))
    save_image(small_simulation.bold.slicer[..., :50], Path("warned.nii"))
    for shard_number, name in enumerate(EXPECTED_STATUSES, start=1):
        if name != "unprocessed":
            fmri_tcca.batch(input_paths, "out", shard=(shard_number, 8))

    for name in ("edited", "warned"):
        run_cli("apply", f"{name}.nii", stems[name], f"{stems[name]}.nii.gz", "--overwrite", "--noise", 1)
    Path(f"{stems['missing']}.nii.gz").unlink()
    truncated_path = Path(f"{stems['truncated']}.nii.gz")
    truncated_path.write_bytes(truncated_path.read_bytes()[:-9])
    sidecar_path = Path(f"{stems['reformatted']}.json")
    sidecar = json.loads(sidecar_path.read_text())
    sidecar_path.write_text(json.dumps(sidecar, sort_keys=True, indent=8))
    Path(f"{stems['withlabels']}_labels.txt").write_text("[1]")

    table = fmri_tcca.group("out")
    assert table["status"].tolist() == list(EXPECTED_STATUSES.values())
    assert table["edited"].tolist() == [1, 0, 0, 0, 0, 0, 1, 0]
    assert "does not exist" in table["notes"][1]
    assert pd.read_csv("out/group.tsv", sep="\t")["status"].equals(table["status"])

    # A result that is written outside the study also clears the failure.
    save_image(small_simulation.bold, Path("failed.nii"))
    run_cli("denoise", "failed.nii", f"{stems['failed']}.nii.gz")
    assert fmri_tcca.group("out")["status"][1] == "done"

    rerun_table = fmri_tcca.batch(input_paths, "out", overwrite=True)
    assert set(rerun_table["status"]) == {"done", "edited", "warned"}

    # One shard with new settings makes the results of the other shards out of date.
    fmri_tcca.batch(input_paths, "out", high_pass=60, overwrite=True, shard=(1, 8))
    assert fmri_tcca.group("out")["status"].tolist() == ["edited"] + ["pending"] * 7
