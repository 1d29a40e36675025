"""The group summary, through the `group` command and the group level of `bids`."""

import csv
import shutil
from pathlib import Path

from helpers import get_data, make_image, run_cli, save_image

APPLE_DOUBLE_MAGIC = b"\x00\x05\x16\x07"


def test_group_level_flags_outlier_run(small_simulation, bold_path):
    """The run's name contains markup, which the report must escape."""
    data = get_data(small_simulation.bold)
    data[..., 30] = 0
    outlier_path = save_image(make_image(small_simulation.bold, data), Path("<i>outlier.nii"))
    normal_paths = [shutil.copy(bold_path, f"run-{index}.nii.gz") for index in range(5)]
    run_cli("batch", outlier_path, *normal_paths, "--out-dir", "out")
    run_cli("bids", ".", "out", "group")

    with Path("out/group.tsv").open() as table_file:
        flags_by_run = {row["run"]: row["outlier"] for row in csv.DictReader(table_file, delimiter="\t")}
    assert "wrecked_volumes" in flags_by_run.pop("<i>outlier_desc-tcca_bold")
    assert list(flags_by_run.values()) == ["n/a"] * 5
    assert "<i>" not in Path("out/group.html").read_text()


def test_group_handles_foreign_files(bold_path):
    """An AppleDouble file is ignored, and `group.tsv` is replaced only if this program wrote it."""
    run_cli("batch", bold_path, "--out-dir", "out")
    Path("out/._in_desc-tcca_bold.json").write_bytes(APPLE_DOUBLE_MAGIC)
    table_path = Path("out/group.tsv")
    table_path.write_text("participant\tage\n")
    assert "Another program wrote" in run_cli("group", "out", status=4)

    table_path.unlink()
    assert "1 run" in run_cli("group", "out")
    assert "1 run" in run_cli("group", "out")  # replaces the table from the previous call
