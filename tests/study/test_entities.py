"""Matching of sidecars, events, masks and confounds to a run, by their entities and directories."""

from pathlib import Path

import pytest
from helpers import write_json

from fmri_tcca.parameters import ExecutionOptions, Inputs, Selection, Settings
from fmri_tcca.study.bids import Dataset

FUNC_DIRECTORY = "sub-01/ses-a/func"
RUN_PREFIX = "sub-01_ses-a_task-a"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan_acquisitions(**selection_options):
    """Return the acquisitions of the dataset in the directory `data`."""
    dataset = Dataset(Path("data"), Selection(**selection_options))
    return dataset.plan_acquisitions(Path("out"), Inputs(""), Settings(), ExecutionOptions(), "tcca")


def plan_image(bold_name, fields_by_path, **selection_options):
    """Add the run `bold_name` and the JSON files `fields_by_path` to the dataset, and return the run's `StudyImage`."""
    write_json(Path("data", FUNC_DIRECTORY, bold_name))
    for relative_path, fields in fields_by_path.items():
        write_json(Path("data", relative_path), **fields)
    images = [image for acquisition in plan_acquisitions(**selection_options) for image in acquisition]
    return next(image for image in images if image.bold_path.name == bold_name)


def find_masks(*name_endings):
    """Write one acquisition's empty files, and return the name ending of each BOLD image's mask, or None."""
    for index, ending in enumerate(name_endings):
        stem = Path("data", FUNC_DIRECTORY, f"{RUN_PREFIX}_{ending}")
        write_json(stem.with_suffix(".json"), RepetitionTime=2, EchoTime=0.01 * (index + 1))
        stem.with_suffix(".nii.gz").touch()
    (images,) = plan_acquisitions()
    mask_paths = [image.inputs.mask for image in images]
    return [path and path.name.removeprefix(f"{RUN_PREFIX}_").removesuffix(".nii.gz") for path in mask_paths]


@pytest.mark.parametrize(
    ("specific_ending", "general_ending"),
    [("acq-x_bold", "bold"), ("space-MNI_desc-preproc_bold", "desc-preproc_bold")],
)
def test_most_specific_sidecar_per_directory(specific_ending, general_ending):
    files = {
        "task-a_bold.json": {"TaskName": "A", "RepetitionTime": 3},
        f"{FUNC_DIRECTORY}/{RUN_PREFIX}_{general_ending}.nii.gz": {},
        f"{FUNC_DIRECTORY}/{RUN_PREFIX}_{general_ending}.json": {"RepetitionTime": 2, "StartTime": 1},
        f"{FUNC_DIRECTORY}/{RUN_PREFIX}_{specific_ending}.json": {"RepetitionTime": 0.8},
    }
    image = plan_image(f"{RUN_PREFIX}_{specific_ending}.nii.gz", files)
    assert image.inputs.metadata == {"TaskName": "A", "RepetitionTime": 0.8}


def test_sidecar_with_fewer_entities_applies():
    files = {f"{FUNC_DIRECTORY}/{RUN_PREFIX}_bold.json": {"RepetitionTime": 2}}
    image = plan_image(f"{RUN_PREFIX}_run-1_bold.nii.gz", files)
    assert image.inputs.metadata == {"RepetitionTime": 2}


def test_tied_sidecars_rejected_unless_superseded():
    stem = f"{RUN_PREFIX}_acq-x_run-1_bold"
    tied_sidecars = {
        f"{FUNC_DIRECTORY}/{RUN_PREFIX}_acq-x_bold.json": {"StartTime": 1},
        f"{FUNC_DIRECTORY}/{RUN_PREFIX}_run-1_bold.json": {"StartTime": 1},
    }
    assert "matches both" in plan_image(f"{stem}.nii.gz", tied_sidecars).pairing_error

    image = plan_image(f"{stem}.nii.gz", {f"{FUNC_DIRECTORY}/{stem}.json": {"RepetitionTime": 2}})
    assert image.pairing_error is None
    assert image.inputs.metadata == {"RepetitionTime": 2}


@pytest.mark.parametrize("directory", ["sub-01/ses-b", "sub-01/ses-b/func", "sub-01/func", "sub-02/ses-a/func"])
def test_files_outside_ancestor_directories_ignored(directory):
    misplaced_names = [
        "task-a_bold.json",
        "task-a_events.tsv",
        f"{RUN_PREFIX}_desc-brain_mask.nii.gz",
        f"{RUN_PREFIX}_desc-confounds_timeseries.tsv",
    ]
    files = {f"{directory}/{name}": {"RepetitionTime": 9} for name in misplaced_names}
    files["task-a_bold.json"] = {"RepetitionTime": 2}
    inputs = plan_image(f"{RUN_PREFIX}_bold.nii.gz", files).inputs
    assert inputs.metadata == {"RepetitionTime": 2}
    assert inputs.events is None
    assert inputs.mask is None
    assert inputs.confounds is None


def test_raw_events_from_nearest_ancestor():
    expected_path = Path("raw/sub-01/sub-01_task-a_events.tsv")
    write_json(expected_path)
    write_json(Path("raw/task-a_events.tsv"))
    write_json(Path("raw/sub-01/ses-b/func/sub-01_task-a_events.tsv"))
    image = plan_image(f"{RUN_PREFIX}_bold.nii.gz", {}, raw_dir=Path("raw"))
    assert image.inputs.events == expected_path.absolute()


def test_mask_and_confounds_not_inherited():
    """Without `acq-x`, the mask and the confounds belong to another acquisition."""
    name_endings = ["desc-brain_mask.nii.gz", "desc-confounds_timeseries.tsv", "events.tsv", "acq-x_events.tsv"]
    files = {f"{FUNC_DIRECTORY}/{RUN_PREFIX}_{ending}": {} for ending in name_endings}
    inputs = plan_image(f"{RUN_PREFIX}_acq-x_bold.nii.gz", files).inputs
    assert inputs.mask is None
    assert inputs.confounds is None
    assert inputs.events.name == f"{RUN_PREFIX}_acq-x_events.tsv"


@pytest.mark.parametrize("part_entity", ["", "part-mag_"])
def test_echoes_match_run_space_mask(part_entity):
    """In a run's native space, fMRIPrep omits the `space` entity from the series but not from the mask."""
    echoes = [f"echo-{index}_{part_entity}desc-preproc_bold" for index in (1, 2, 3)]
    combined_series = f"{part_entity}desc-preproc_bold"
    run_mask = f"{part_entity}space-run_desc-brain_mask"
    anatomical_mask = f"{part_entity}space-T1w_desc-brain_mask"
    assert find_masks(*echoes, combined_series, run_mask, anatomical_mask) == [run_mask] * 4


@pytest.mark.parametrize(
    ("bold_space", "mask_spaces", "expected_mask"),
    [
        ("", ["", "space-run_"], "desc-brain_mask"),
        ("space-run_", ["", "space-run_"], "space-run_desc-brain_mask"),
        ("space-run_", [""], "desc-brain_mask"),
        ("", ["space-session_", "space-T1w_"], None),
        ("space-T1w_", ["", "space-run_"], None),
    ],
)
def test_mask_matches_only_same_space(bold_space, mask_spaces, expected_mask):
    masks = [f"{space}desc-brain_mask" for space in mask_spaces]
    assert find_masks(f"{bold_space}desc-preproc_bold", *masks) == [expected_mask]
