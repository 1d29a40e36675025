"""Planning of a study from a BIDS dataset: its acquisitions, their associated files and the derivative's metadata."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import replace
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote, urlsplit

from fmri_tcca.errors import InputError, OutputError
from fmri_tcca.io.images.atlas_matching import is_name_compatible
from fmri_tcca.io.inheritance import BidsFile, normalise_entities
from fmri_tcca.io.results import filenames
from fmri_tcca.io.results.atomic_write import write_shared_file
from fmri_tcca.io.results.ownership import is_same_file
from fmri_tcca.io.results.sidecar import GENERATED_BY, PROGRAM, format_json, read_json
from fmri_tcca.options import PathLike
from fmri_tcca.parameters import ExecutionOptions, Inputs, Selection, Settings
from fmri_tcca.study.acquisition import Acquisition
from fmri_tcca.study.batch import expand_patterns
from fmri_tcca.study.bids_query import select_images
from fmri_tcca.study.entities import (
    ECHO_ENTITIES,
    RUN_SPACE_NAMES,
    SPATIAL_ENTITIES,
    DatasetIndex,
    find_nearest_file,
    get_acquisition_name,
    list_space_aliases,
)
from fmri_tcca.study.image import StudyImage, make_image, validate_distinct_outputs

DESCRIPTION_FILENAME = "dataset_description.json"
BIDS_VERSION = "1.10.0"
VOLUME_EXTENSIONS = (".nii.gz", ".nii")
SERIES_EXTENSIONS = (*VOLUME_EXTENSIONS, ".dtseries.nii", ".func.gii")  # the most informative for classification first
NATIVE_SPACES = (*RUN_SPACE_NAMES, "T1w", "anat")  # the spaces with the least resampling
SLICE_TIMING_FIELDS = ("SliceTiming", "SliceEncodingDirection")
BIDSIGNORE_PATTERNS = (
    *(f"*_bold{suffix.format('.*')}" for file_type, suffix in filenames.SUFFIXES.items() if file_type != "sidecar"),
    *("*_timeseries.tsv", "*_timeseries.json", "*_edits.json"),
    *("*.dtseries.nii", "*.func.gii", "*_den-*", "*_hemi-*", "*_space-fs*"),  # surfaces and their sidecars
    *("/group.tsv", "/group.html"),
)


def get_ignore_reason(file: BidsFile) -> str | None:
    """Return why the BOLD image `file` is not cleaned, or None if it can be."""
    if file.entities.get("part", "mag") != "mag":
        return "it is not a magnitude image"
    if file.entities.get("desc", "preproc") != "preproc":
        return f"it has been processed further (desc-{file.entities['desc']})"
    if file.extension not in SERIES_EXTENSIONS:
        return f"its extension ({file.extension}) is not a supported BIDS format for BOLD series"
    return None


def rank_for_fitting(run: BidsFile) -> tuple[Any, ...]:
    """Return a sort key that orders an acquisition's images from the most to the least suitable for the fit.

    A file that git-annex has not fetched is last. Volumes precede surfaces, the combined echoes precede the second
    echo and then the others, and native spaces precede templates.
    """
    echo_index = dict(normalise_entities(run.entities)).get("echo")
    is_missing = not run.path.exists()
    format_rank = 0 if run.extension in VOLUME_EXTENSIONS else SERIES_EXTENSIONS.index(run.extension)
    is_resampled = run.entities.get("space") not in NATIVE_SPACES
    return is_missing, format_rank, echo_index is not None, echo_index != "2", is_resampled, run.path


def is_volume_in_echo_space(echo: BidsFile, run: BidsFile) -> bool:
    """Return whether `run` is an existing volume in the same space as `echo`."""
    if run.extension not in VOLUME_EXTENSIONS or not run.path.exists():
        return False
    return any(
        all(alias.get(key) == echo.entities.get(key) for key in SPATIAL_ENTITIES)
        for alias in list_space_aliases(run.entities)
    )


def select_echoes(runs: Sequence[BidsFile]) -> list[BidsFile]:
    """Return the echoes among `runs` that are in the least resampled space, or none if there are fewer than two."""
    echoes = [run for run in runs if "echo" in run.entities]
    if not echoes:
        return []
    best_echo = min(echoes, key=rank_for_fitting)
    same_space_echoes = [echo for echo in echoes if is_volume_in_echo_space(best_echo, echo)]
    return same_space_echoes if len(same_space_echoes) > 1 else []


def get_confounds_filename(runs: Sequence[BidsFile]) -> str:
    """Return fMRIPrep's name for the confounds table of `runs`, which omits the echo and space but includes `part`."""
    part_entity = "_part-mag" if all("part" in run.entities for run in runs) else ""
    return f"{get_acquisition_name(runs[0].entities)}{part_entity}_desc-confounds_timeseries.tsv"


def get_raw_entities(run: BidsFile) -> dict[str, str]:
    """Return the entities of `run` without those that preprocessing added."""
    return {key: value for key, value in run.entities.items() if key not in SPATIAL_ENTITIES | {"desc"}}


def select_meshes(run: BidsFile, meshes: Sequence[PathLike]) -> Sequence[PathLike]:
    """Return those of the left and right `meshes` on which `run` is sampled."""
    if run.extension in VOLUME_EXTENSIONS:
        return ()
    if "hemi" in run.entities and meshes:
        return [meshes[0] if run.entities["hemi"] == "L" else meshes[-1]]
    return meshes


def expand_shared_inputs(patterns: Inputs, runs: Sequence[BidsFile], selected_paths: set[Path]) -> list[Inputs]:
    """Return the inputs in `patterns` for each of the `runs` of an acquisition, with its own meshes and atlases.

    An image in a space for which no atlas is named gets none. If that holds for all selected images, they get every
    atlas, so that their headers decide and a mismatch is reported.
    """
    inputs_per_run = [
        expand_patterns(replace(patterns, surface=select_meshes(run, patterns.surface)), run.path) for run in runs
    ]
    atlases_per_run = [
        [atlas for atlas in inputs.atlas if is_name_compatible(Path(str(atlas)).name, run.path.name)]
        for run, inputs in zip(runs, inputs_per_run)
    ]
    has_match = any(atlases for run, atlases in zip(runs, atlases_per_run) if run.path in selected_paths)
    return [
        replace(inputs, atlas=atlases, atlas_labels=inputs.atlas_labels if atlases else None)
        if has_match or run.path not in selected_paths
        else inputs
        for run, inputs, atlases in zip(runs, inputs_per_run, atlases_per_run)
    ]


class Dataset:
    """A raw or derivative BIDS dataset, with the BOLD images that the user selected."""

    def __init__(self, root: Path, selection: Selection) -> None:
        """Index the dataset at `root`, its raw dataset and its extra confounds, and apply `selection`."""
        for directory in filter(None, (root, selection.raw_dir, selection.extra_confounds)):
            if not directory.is_dir():
                raise InputError(f"{directory} is not a directory. Specify the root directory of a BIDS dataset.")
        self.root = root
        self.selection = selection
        self.index = DatasetIndex(root)
        description_path = root / DESCRIPTION_FILENAME
        self.description = read_json(description_path) if os.path.lexists(description_path) else {}
        raw_root, self.is_raw_trusted = (selection.raw_dir, True) if selection.raw_dir else self.find_raw_dataset()
        self.raw_index = DatasetIndex(raw_root) if raw_root else self.index
        self.extra_confounds_index = DatasetIndex(selection.extra_confounds) if selection.extra_confounds else None
        images = [file for file in self.index.list_files("bold") if not file.extension.endswith((".json", ".tsv"))]
        self.all_images = sorted(images, key=lambda file: file.path)
        self.selected_images = select_images(self.all_images, selection, root, self.read_metadata)

    def find_raw_dataset(self) -> tuple[Path | None, bool]:
        """Return the root of the raw dataset, or None, and whether it can be trusted to belong to this study.

        A dataset that contains this one, or that this one contains, is trusted. The fallback in `DatasetLinks` is not,
        because it is usually a container's /data, which may now hold another study.
        """
        resolved_root = self.root.resolve()
        nested_roots = [path.parent for path in (resolved_root, resolved_root.parent) if path.name == "derivatives"]
        if self.description.get("DatasetType") == "derivative":
            nested_roots.append(self.root / "sourcedata" / "raw")
        link = urlsplit(str(self.description.get("DatasetLinks", {}).get("raw", "")))
        linked_roots = [self.root / unquote(link.path)] if link.path and link.scheme in ("", "file") else []
        for raw_root in (*nested_roots, *linked_roots):
            if (raw_root / DESCRIPTION_FILENAME).exists():
                return raw_root, raw_root in nested_roots
        return None, True

    def find_ignored_images(self) -> dict[Path, str]:
        """Return the reason for each selected image that cannot be cleaned."""
        return {file.path: reason for file in self.selected_images if (reason := get_ignore_reason(file))}

    def plan_acquisitions(
        self, out_dir: Path, patterns: Inputs, settings: Settings, options: ExecutionOptions, desc: str
    ) -> list[Acquisition]:
        """Return the acquisitions that have a selected image, each with all its images and the one to fit first.

        `patterns` has the inputs that the dataset does not supply, whose paths may contain placeholders. `desc` is the
        `desc` entity of the outputs.
        """
        selected_paths = {run.path for run in self.selected_images}
        acquisitions: list[Acquisition] = []
        for (subdirectory, acquisition_name), runs in self.group_images().items():
            if selected_paths.isdisjoint(run.path for run in runs):
                continue
            directory = out_dir.absolute() / subdirectory
            echoes = [] if self.selection.no_echoes else select_echoes(runs)
            # The echoes can be used only if the fitted image is in their space, so such images are sorted first.
            runs.sort(key=lambda run: (not (echoes and is_volume_in_echo_space(echoes[0], run)), rank_for_fitting(run)))
            images = []
            for run, inputs in zip(runs, expand_shared_inputs(patterns, runs, selected_paths)):
                image = replace(
                    make_image(inputs, out_dir, subdirectory, settings, options, desc),
                    edit_record_path=filenames.get_output_path(directory / f"{acquisition_name}_desc-{desc}", "edits"),
                    shared_table_path=directory / get_confounds_filename(runs),
                    is_selected=run.path in selected_paths,
                )
                try:
                    image = self.attach_inputs(image, run, runs)
                    if echoes and run is runs[0]:
                        image = self.attach_echoes(image, echoes)
                except InputError as error:
                    image = replace(image, pairing_error=str(error))
                images.append(image)
            acquisitions.append(images)
        if not acquisitions:
            raise self.make_no_images_error()
        validate_distinct_outputs([image for acquisition in acquisitions for image in acquisition if image.is_selected])
        return acquisitions

    def group_images(self) -> dict[tuple[Path, str], list[BidsFile]]:
        """Return the images that can be cleaned, grouped by subdirectory and acquisition name."""
        groups = defaultdict(list)
        for run in self.all_images:
            if get_ignore_reason(run) is None:
                groups[self.get_subdirectory(run), get_acquisition_name(run.entities)].append(run)
        return groups

    def make_no_images_error(self) -> InputError:
        """Return the error for a dataset with no image to clean."""
        if self.index.list_files("boldref") and not self.index.list_files("bold"):
            return InputError(
                f"{self.root} has fMRIPrep's transforms but no BOLD series, which is the output of --level minimal "
                "or resampling. Run fMRIPrep again with --level full."
            )
        return InputError(
            f"{self.root} has no sub-*/[ses-*/]func/*_bold image to clean. Specify the dataset's root directory."
        )

    def get_subdirectory(self, run: BidsFile) -> Path:
        """Return the directory of `run`, relative to the dataset's root."""
        return run.path.parent.relative_to(self.root)

    def read_metadata(self, run: BidsFile) -> dict[str, Any]:
        """Return the sidecar fields of `run`, merged according to the BIDS inheritance principle."""
        return self.index.read_metadata(self.get_subdirectory(run), run.entities, run.path)

    def list_source_indices(self, run: BidsFile) -> list[DatasetIndex]:
        """Return the datasets in which to find the events and recordings of `run`: the raw one, then this one.

        An untrusted raw dataset is used only if it contains the same acquisition.
        """
        is_raw_usable = self.is_raw_trusted or any(
            get_acquisition_name(file.entities) == get_acquisition_name(run.entities)
            for file in self.raw_index.files["bold", run.entities["sub"]]
        )
        return [self.raw_index, self.index] if is_raw_usable else [self.index]

    def find_events(self, run: BidsFile) -> Path | None:
        """Return the events table of `run`, or None."""
        for index in self.list_source_indices(run):
            if levels := index.find_applicable_files(
                self.get_subdirectory(run), get_raw_entities(run), "events", [".tsv"]
            ):
                return find_nearest_file(levels, run.path)
        return None

    def find_recordings(self, run: BidsFile) -> list[Path]:
        """Return the physiological recordings of `run`, one for each `recording` entity.

        Unlike events, a recording belongs to one acquisition, so its name must have the run's entities.
        """
        subdirectory = self.get_subdirectory(run)
        for index in self.list_source_indices(run):
            labels = {file.entities.get("recording", "") for file in index.files["physio", run.entities["sub"]]}
            paths = []
            for label in sorted(labels):
                entities = get_raw_entities(run) | ({"recording": label} if label else {})
                levels = index.find_applicable_files(
                    subdirectory, entities, "physio", [".tsv.gz", ".tsv"], ECHO_ENTITIES | {"rec"}
                )
                if path := find_nearest_file(levels, run.path):
                    paths.append(path)
            if paths:
                return paths
        return []

    def read_raw_slice_timing(self, run: BidsFile) -> dict[str, Any]:
        """Return the `SLICE_TIMING_FIELDS` of the raw image of `run`, which fMRIPrep does not copy."""
        index = self.list_source_indices(run)[0]
        metadata = index.read_metadata(self.get_subdirectory(run), get_raw_entities(run), run.path)
        return {key: metadata[key] for key in SLICE_TIMING_FIELDS if key in metadata}

    def find_extra_confounds(self, run: BidsFile) -> list[Path]:
        """Return the tables for `run` in the `extra_confounds` directory, one for each `desc` entity."""
        index = self.extra_confounds_index
        if index is None:
            return []
        descs = {file.entities.get("desc", "") for file in index.list_files("timeseries")} - {""}
        table_paths = []
        for desc in sorted(descs):
            levels = index.find_applicable_files(
                self.get_subdirectory(run),
                run.entities | {"desc": desc},
                "timeseries",
                [".tsv", ".tsv.gz"],
                ECHO_ENTITIES | SPATIAL_ENTITIES,
            )
            if table_path := find_nearest_file(levels, run.path):
                table_paths.append(table_path)
        if not table_paths:
            raise InputError(
                f"{index.root} has no confounds table for {run.path.name}. "
                f"Use a name such as {get_acquisition_name(run.entities)}_desc-physio_timeseries.tsv."
            )
        return table_paths

    def find_confounds(self, run: BidsFile) -> Path | None:
        """Return fMRIPrep's confounds table for `run`. The current suffix has priority over the former one."""
        entities = run.entities | {"desc": "confounds"}
        levels = []
        for suffix in ("regressors", "timeseries"):
            levels += self.index.find_applicable_files(
                self.get_subdirectory(run), entities, suffix, [".tsv"], ECHO_ENTITIES | SPATIAL_ENTITIES
            )
        return find_nearest_file(levels, run.path)

    def find_mask(self, run: BidsFile) -> Path | None:
        """Return the brain mask in the space of `run`. One that uses the same name for that space has priority."""
        subdirectory = self.get_subdirectory(run)
        for entities in list_space_aliases(run.entities | {"desc": "brain"}):
            levels = self.index.find_applicable_files(subdirectory, entities, "mask", VOLUME_EXTENSIONS, ECHO_ENTITIES)
            if levels:
                return find_nearest_file(levels, run.path)
        return None

    def attach_inputs(self, image: StudyImage, run: BidsFile, acquisition_runs: Sequence[BidsFile]) -> StudyImage:
        """Return `image` with the metadata, mask, confounds, events and recordings of its BOLD file `run`.

        `acquisition_runs` are all images of the same acquisition, and supply the timing if `run` has none.
        """
        metadata = self.read_metadata(run)
        if "RepetitionTime" not in metadata:  # Older versions of fMRIPrep wrote no sidecar for surfaces.
            fallback = self.read_metadata(min(acquisition_runs, key=rank_for_fitting))
            metadata |= {key: fallback[key] for key in ("RepetitionTime", "StartTime", "TaskName") if key in fallback}
        events_path = None
        notes = []
        if not self.selection.no_events:
            events_path = self.find_events(run)
            if events_path is None and "rest" not in run.entities.get("task", "").casefold():
                notes.append(
                    "No events were found for this task run, so the task signal is not protected. "
                    "Specify the raw dataset."
                )
        recording_paths = self.find_recordings(run) if self.selection.physio else []
        if self.selection.physio and not recording_paths:
            notes.append("No physiological recording was found for this run, so none was used. Check the raw dataset.")
        is_on_acquisition_grid = run.extension in VOLUME_EXTENSIONS and run.entities.get("space") in RUN_SPACE_NAMES
        if recording_paths and is_on_acquisition_grid and not metadata.get("SliceTimingCorrected"):
            metadata = self.read_raw_slice_timing(run) | metadata
        confounds_path = self.find_confounds(run)
        mask_path = self.find_mask(run) if run.extension in VOLUME_EXTENSIONS else None
        extra_confounds_paths = [
            path
            for path in self.find_extra_confounds(run)
            if not (confounds_path and is_same_file(path, confounds_path))
        ]
        inputs = replace(
            image.inputs,
            mask=mask_path,
            confounds=confounds_path,
            extra_confounds=extra_confounds_paths,
            events=events_path,
            physio=recording_paths,
            metadata=metadata,
            provenance={**image.inputs.provenance, **self.build_derivative_fields(run, metadata)},
            notes=notes,
        )
        return replace(image, inputs=inputs)

    def attach_echoes(self, image: StudyImage, echoes: Sequence[BidsFile]) -> StudyImage:
        """Return `image` with the paths and echo times of `echoes`, or with a note if an echo time is missing."""
        echo_times_s = [self.read_metadata(echo).get("EchoTime") for echo in echoes]
        if all(isinstance(echo_time_s, int | float) for echo_time_s in echo_times_s):
            echo_paths = [echo.path.absolute() for echo in echoes]
            inputs = replace(image.inputs, echoes=echo_paths, echo_times=cast(list[float], echo_times_s))
        else:
            note = "The echoes were not used for classification, because not all their sidecars have an EchoTime."
            inputs = replace(image.inputs, notes=[*image.inputs.notes, note])
        return replace(image, inputs=inputs)

    def build_derivative_fields(self, run: BidsFile, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Return the sidecar fields that BIDS requires of a derivative of `run`.

        Denoising changes none of them, so the values in the source's `metadata` take precedence over the defaults.
        """
        source_uri = f"bids:source:{run.path.relative_to(self.root).as_posix()}"
        defaults = {"TaskName": run.entities.get("task", "unknown"), "SkullStripped": False}
        for entity, key in (("res", "Resolution"), ("den", "Density")):
            if entity in run.entities:
                defaults[key] = f"As in {source_uri}"
        if "space" in run.entities:
            defaults["SpatialReference"] = source_uri
        return {key: metadata.get(key, default) for key, default in defaults.items()} | {"Sources": [source_uri]}

    def write_description(self, out_dir: Path, dry_run: bool) -> None:
        """Write the `dataset_description.json` and `.bidsignore` that make `out_dir` a derivative dataset.

        The user's additions to both files are preserved. With `dry_run`, only validate `out_dir`.
        """
        source_link = Path(os.path.relpath(self.root.resolve(), out_dir.resolve())).as_posix()
        description_path = out_dir / DESCRIPTION_FILENAME
        has_description = description_path.exists()
        existing_description = read_json(description_path) if has_description else {}
        if source_link == "." or (has_description and PROGRAM not in str(existing_description.get("GeneratedBy"))):
            raise OutputError(
                f"{out_dir} contains another dataset. Specify a separate output directory, such as derivatives/tcca."
            )

        new_texts = {}
        default_description = {
            "Name": f"{self.description.get('Name', self.root.resolve().name)}, denoised by fmri-tcca",
            "BIDSVersion": BIDS_VERSION,
            "DatasetType": "derivative",
            "GeneratedBy": GENERATED_BY,
        }
        dataset_links = existing_description.get("DatasetLinks", {}) | {"source": source_link}
        description = (existing_description or default_description) | {"DatasetLinks": dataset_links}
        if description != existing_description:
            new_texts[description_path] = format_json(description)

        bidsignore_path = out_dir / ".bidsignore"
        existing_patterns = bidsignore_path.read_text().splitlines() if bidsignore_path.exists() else []
        if not set(BIDSIGNORE_PATTERNS) <= set(existing_patterns):
            unique_patterns = dict.fromkeys([*existing_patterns, *BIDSIGNORE_PATTERNS])
            new_texts[bidsignore_path] = "\n".join(unique_patterns) + "\n"

        if not dry_run:
            for path, text in new_texts.items():
                write_shared_file(path, text)
