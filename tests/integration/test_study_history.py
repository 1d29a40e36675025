"""Tests that a study's files depend on its inputs, settings and edits, and not on the order of commands."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from helpers import (
    get_data,
    make_image,
    make_motion_columns,
    read_directory,
    read_sidecar,
    run_cli,
    save_image,
    write_json,
    write_table,
)

import fmri_tcca
from fmri_tcca.io.results import atomic_write

SUBJECTS = ("01", "02")
NATIVE_SPACE = "T1w"
TEMPLATE_SPACE = "MNI152NLin2009cAsym"
SPACES = (NATIVE_SPACE, TEMPLATE_SPACE)
SETTINGS = ({}, {"high_pass": 80}, {"keep_kinds": "spike", "global_signal": True}, {"components": 12})
SHARED_CONFOUNDS_PATH = Path("out/sub-01/func/sub-01_task-rest_desc-confounds_timeseries.tsv")


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    """Write the dataset "in", with one run in both spaces for each subject, to a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    for seed, subject in enumerate(SUBJECTS):
        simulation = fmri_tcca.simulate(seed=seed, shape=(14, 16, 12), volumes=64)
        native_data = get_data(simulation.bold)
        resampled_data = (native_data[1:] + native_data[:-1]) / 2
        save_image(make_image(simulation.bold, native_data), get_input_path(subject, NATIVE_SPACE))
        save_image(make_image(simulation.bold, resampled_data), get_input_path(subject, TEMPLATE_SPACE))
        confounds = make_motion_columns(simulation.motion) | {"csf": native_data[7, 8, 6]}
        write_table(Path(f"in/sub-{subject}/func/sub-{subject}_task-rest_desc-confounds_timeseries.tsv"), confounds)


def get_input_path(subject, space):
    return Path(f"in/sub-{subject}/func/sub-{subject}_task-rest_space-{space}_desc-preproc_bold.nii")


def get_output_stem(output_directory, subject, space, desc="tcca"):
    return Path(f"{output_directory}/sub-{subject}/func/sub-{subject}_task-rest_space-{space}_desc-{desc}_bold")


def find_differing_paths(first_directory, second_directory):
    differing_items = read_directory(Path(first_directory)).items() ^ read_directory(Path(second_directory)).items()
    return sorted({str(path) for path, _ in differing_items})


class StudyStateMachine:
    """Applies random operations to a study, and tracks the settings and edits that its results should have."""

    def __init__(self, seed, monkeypatch):
        self.rng = random.Random(seed)
        self.monkeypatch = monkeypatch
        self.output_directory = Path("a/out")
        self.settings = {}
        self.expected_edits = {subject: {} for subject in SUBJECTS}  # weights by component number

    def run_study(self, **options):
        table = fmri_tcca.bids(
            "in", self.output_directory, report=True, overwrite=True, jobs=1, **self.settings, **options
        )
        if "participants" not in options:  # The table also lists unselected runs, which may be corrupt.
            assert "failed" not in set(table["status"]), table["notes"].tolist()

    def run_subset(self):
        self.run_study(participants=self.rng.choice(SUBJECTS), space=self.rng.choice([(), *SPACES]))

    def update_settings(self):
        previous_settings = self.settings
        self.settings = self.rng.choice(SETTINGS)
        if previous_settings.get("components") != self.settings.get("components"):  # A new fit invalidates the edits.
            self.expected_edits = {subject: {} for subject in SUBJECTS}
            self.run_study(discard_edits=True)

    def interrupt_study(self):
        """Run the study, and raise `KeyboardInterrupt` after a random number of writes."""
        original_write = atomic_write.AtomicWriter.write_content
        remaining_writes = iter(range(self.rng.randrange(40)))

        def write_or_interrupt(*arguments):
            if next(remaining_writes, None) is None:
                raise KeyboardInterrupt
            original_write(*arguments)

        with self.monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(atomic_write.AtomicWriter, "write_content", write_or_interrupt)
            self.run_study()

    def move_outputs(self):
        """Move the output directory to a different depth, which changes the relative paths of the inputs."""
        parent = Path("b" if len(self.output_directory.parts) == 3 else "c/d")
        parent.mkdir(parents=True, exist_ok=True)
        self.output_directory = self.output_directory.rename(parent / "out")

    def truncate_image(self):
        if image_paths := sorted(self.output_directory.glob("sub-*/func/*.nii.gz")):
            self.rng.choice(image_paths).write_bytes(b"")

    def apply_edit(self):
        """Change one component's weight by a random editing method, or discard the subject's edits."""
        subject = self.rng.choice(SUBJECTS)
        space = self.rng.choice(SPACES)
        self.run_study(participants=subject)
        stem = get_output_stem(self.output_directory, subject, space)
        sidecar = read_sidecar(stem)
        edits = self.expected_edits[subject]
        component_number = self.rng.randint(1, 4)
        is_noise = bool(sidecar["Weights"][component_number - 1])
        automatic_weight = sidecar["AutomaticWeights"][component_number - 1]
        apply_command = ["apply", get_input_path(subject, space), stem, f"{stem}.nii.gz", "--overwrite"]

        match self.rng.choice(["option", "table", "labels", "record", "discard"]):
            case "discard":
                run_cli(*apply_command, "--discard-edits")
                edits.clear()
                return
            case "option":
                weight = 0.0 if is_noise else 1.0
                run_cli(*apply_command, "--keep" if is_noise else "--noise", component_number)
            case "record":
                weight = 0.4
                edit_record = {"Fit": sidecar["MixingChecksum"], "Weights": {component_number: weight}}
                run_cli(*apply_command, "--edits", json.dumps(edit_record))
                edits.clear()  # A record replaces all previous edits.
            case "table":
                weight = 0.7
                metrics = pd.read_csv(f"{stem}_metrics.tsv", sep="\t", dtype={"weight": float})
                metrics.loc[component_number - 1, "weight"] = weight
                metrics.to_csv(f"{stem}_metrics.tsv", sep="\t", index=False)
            case "labels":
                weight = 0.0 if is_noise else (automatic_weight or 1.0)
                noise_components = sorted(set(sidecar["NoiseComponents"]) ^ {component_number})
                padding = " " * self.rng.randrange(99)  # It distinguishes this file from an earlier, equal list.
                Path(f"{stem}_labels.txt").write_text(f"{noise_components}{padding}")

        if weight == automatic_weight:
            edits.pop(component_number, None)
        else:
            edits[component_number] = weight


@pytest.mark.parametrize("seed", range(10))
def test_random_command_sequence_matches_fresh_study(seed, monkeypatch):
    study = StudyStateMachine(seed, monkeypatch)
    study.run_subset()
    operations = [
        study.run_subset,
        study.update_settings,
        study.interrupt_study,
        study.move_outputs,
        study.truncate_image,
        *[study.apply_edit] * 3,
    ]
    for _ in range(9):
        operation = study.rng.choice(operations)
        operation()
    study.run_study()
    for labels_path in study.output_directory.rglob("*_labels.txt"):
        labels_path.unlink()
    study.run_study()

    fresh_directory = study.output_directory.with_name("fresh")
    for subject, edits in study.expected_edits.items():
        sidecar = read_sidecar(get_output_stem(study.output_directory, subject, NATIVE_SPACE))
        write_json(
            fresh_directory / f"sub-{subject}/func/sub-{subject}_task-rest_desc-tcca_edits.json",
            Input=get_input_path(subject, NATIVE_SPACE).name,
            Fit=sidecar["MixingChecksum"],
            Weights=edits,
        )
    fmri_tcca.bids("in", fresh_directory, report=True, **study.settings)
    assert find_differing_paths(study.output_directory, fresh_directory) == []


def test_fitted_image_independent_of_selected_space():
    assert "2 done" in run_cli("bids", "in", "out", "participant", "--space", TEMPLATE_SPACE, "--jobs", 1)
    sidecar = read_sidecar(get_output_stem("out", "01", TEMPLATE_SPACE))
    assert sidecar["FittedTo"] == get_input_path("01", NATIVE_SPACE).name

    fmri_tcca.bids("in", "out", overwrite=True)
    fmri_tcca.bids("in", "fresh")
    assert find_differing_paths("out", "fresh") == []


def test_edit_updates_unselected_spaces_and_confounds():
    fmri_tcca.bids("in", "out", participants="01")
    native_stem = get_output_stem("out", "01", NATIVE_SPACE)
    original_confounds = SHARED_CONFOUNDS_PATH.read_bytes()

    input_path = get_input_path("01", NATIVE_SPACE)
    run_cli("apply", input_path, native_stem, f"{native_stem}.nii.gz", "--overwrite", "--noise", "1-3")
    edited_confounds = SHARED_CONFOUNDS_PATH.read_bytes()
    assert edited_confounds != original_confounds
    assert edited_confounds == Path(f"{native_stem}_confounds.tsv").read_bytes()
    assert fmri_tcca.group("out")["status"].tolist() == ["pending"]

    table = fmri_tcca.bids("in", "out", participants="01", space=NATIVE_SPACE)
    template_sidecar = read_sidecar(get_output_stem("out", "01", TEMPLATE_SPACE))
    assert template_sidecar["Weights"][:3] == [1, 1, 1]
    assert table["status"].tolist() == ["edited"]


@pytest.mark.parametrize("desc_order", [("preproc", "gsr", "tcca"), ("tcca", "gsr", "preproc")])
def test_shared_confounds_belong_to_desc_preproc(desc_order):
    """Each `desc` has a separate table, and the one with fMRIPrep's file name is that of "preproc"."""
    for desc in desc_order:
        fmri_tcca.bids("in", "out", participants="01", desc=desc, global_signal=desc != "preproc")
    stems = {desc: get_output_stem("out", "01", NATIVE_SPACE, desc) for desc in desc_order}
    confounds_by_desc = {desc: Path(f"{stem}_confounds.tsv").read_bytes() for desc, stem in stems.items()}
    shared_confounds = SHARED_CONFOUNDS_PATH.read_bytes()
    assert shared_confounds == confounds_by_desc["preproc"]
    assert shared_confounds != confounds_by_desc["gsr"]
