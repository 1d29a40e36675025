"""Processing of one acquisition of a study.

An acquisition is fitted once. All its spaces, hemispheres and echoes are cleaned with that fit and one edit record.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import cast

import numpy as np

from fmri_tcca.errors import InputError, OutputError, TccaError
from fmri_tcca.io.paths import get_stem
from fmri_tcca.io.results import decomposition, filenames, locking, migrations
from fmri_tcca.io.results.atomic_write import write_json
from fmri_tcca.io.results.decomposition import StoredDecomposition
from fmri_tcca.io.results.edits import ManualClassification
from fmri_tcca.io.results.ownership import try_read_json
from fmri_tcca.io.results.sidecar import FINGERPRINT
from fmri_tcca.io.tables import confounds_table
from fmri_tcca.parameters import DEFAULT_DESC
from fmri_tcca.study.image import (
    BYTES_PER_MIB,
    ImageState,
    StudyImage,
    compute_digest,
    estimate_image_memory,
    get_output_name,
    inspect_image,
)
from fmri_tcca.workflow import denoising, editing
from fmri_tcca.workflow.apply import clean_run, reuse_fit_inputs
from fmri_tcca.workflow.result import extract_decomposition

# All images of an acquisition, whether or not they are selected. The components are fitted to the first.
type Acquisition = Sequence[StudyImage]

DONE = "done"
SKIPPED = "skipped"
FAILED = "failed"
READY = "ready"
# The `desc` values whose confounds table can be copied to fMRIPrep's table name, in order of priority.
# nilearn pairs that name with the desc-preproc image, so "preproc" is first.
SHARED_TABLE_DESCS = ("preproc", DEFAULT_DESC)


@dataclass(frozen=True)
class StatusUpdate:
    """The outcome of processing one image."""

    image: StudyImage
    status: str  # DONE, SKIPPED, FAILED or READY
    error: str | None = None
    details: Sequence[str] = ()  # the result's warnings, or in a dry run the description of the inputs


def capture_failure[Value](image: StudyImage, operation: Callable[[], Value]) -> Value | StatusUpdate:
    """Return the result of `operation`, or a failure of `image` if it raises, so that other images can continue."""
    try:
        return operation()
    except Exception as error:
        message = str(error) if isinstance(error, TccaError) else f"unexpected {error!r}"
        return make_failure_update(image, message)


def make_failure_update(image: StudyImage, message: str) -> StatusUpdate:
    """Return a failure of `image`, with its path prepended to `message` unless that already names the file."""
    if image.bold_path.name not in message:
        message = f"{image.bold_path}: {message}"
    return StatusUpdate(image, FAILED, message)


def select_fitted_images(acquisition: Acquisition) -> list[StudyImage]:
    """Return the images to fit: the first of `acquisition`, and its right hemisphere if it has one."""
    primary_image, *other_images = acquisition
    right_hemisphere_name = primary_image.bold_path.name.replace("_hemi-L", "_hemi-R")
    return [primary_image, *(image for image in other_images if image.bold_path.name == right_hemisphere_name)]


class AcquisitionTask:
    """The fit and the edit record that an acquisition's images share while their results are updated."""

    def __init__(self, fitted_states: Sequence[ImageState], states: Sequence[ImageState]) -> None:
        """Load the stored fit and its edits, if an image has a current result.

        `states` describes the acquisition's images, and `fitted_states` those that the components are fitted to.
        """
        self.fitted_states = fitted_states
        self.states = states
        self.primary_image = fitted_states[0].image
        self.fit = self.read_stored_fit()
        self.edit_record = None if self.fit is None else self.collect_edits(self.fit)

    def read_stored_fit(self) -> StoredDecomposition | None:
        """Return the first readable fit among the current results, or None.

        Audited results have priority, and only they can be reused if an audit is requested.
        """
        results = [state.result for state in self.states if state.result and self.is_current(state)]
        audited_results = [result for result in results if result.summary.audit]
        if audited_results or self.primary_image.options.audit:
            results = audited_results
        for result in results:
            with suppress(InputError):
                return decomposition.read_time_courses(result)
        return None

    def compute_fingerprint(self, state: ImageState) -> str:
        """Return the digest of the inputs and settings of the fitted images and of the image of `state`."""
        return compute_digest([dependency.fingerprint for dependency in (*self.fitted_states, state)])

    def is_current(self, state: ImageState) -> bool:
        """Return whether the result of `state` was computed from the current inputs, settings and program version."""
        return state.sidecar.get(FINGERPRINT) == self.compute_fingerprint(state)

    def collect_edits(self, fit: StoredDecomposition) -> ManualClassification:
        """Return the manual edits of `fit`, merged from the edit record, the metrics tables and the label files.

        With `discard_edits`, return a record without edits that marks the existing label files as read.
        """
        empty_record = ManualClassification(self.primary_image.bold_path.name, fit.summary.mixing_checksum)
        if self.primary_image.options.discard_edits:
            label_paths = [state.image.get_output_path("labels") for state in self.states]
            return editing.record_label_files(empty_record, label_paths)
        unedited_summary = replace(fit.summary, weights=fit.summary.automatic_weights, keep_local=False)
        automatic_weights = fit.components.weights
        # An image without a readable result can still have a label file, so it counts as an unedited result.
        results = [
            state.result
            or StoredDecomposition(
                summary=unedited_summary,
                files=filenames.find_stored_paths(get_stem(state.image.output_path), {}),
                table_weights=automatic_weights,
            )
            for state in self.states
        ]
        return editing.merge_edits(empty_record, self.primary_image.edit_record_path, results, with_label_files=True)

    def has_no_edits(self) -> bool:
        """Return whether there is no manual edit to retain, so that one pass can fit and clean the run."""
        if any(state.image.get_output_path("labels").exists() for state in self.states):
            return False
        if self.primary_image.options.discard_edits:
            return True
        results = [state.result for state in self.states if state.result]
        return not editing.has_edits(self.primary_image.edit_record_path, results)

    def has_applied_edits(self, state: ImageState) -> bool:
        """Return whether the result of `state` is current, has the shared fit and has the recorded edits."""
        if not (self.fit and self.edit_record and state.result and self.is_current(state)):
            return False
        summary = state.result.summary
        expected_weights = self.edit_record.apply_to(self.fit.components.weights)
        return (
            summary.mixing_checksum == self.edit_record.fit_checksum
            and summary.audit == self.fit.summary.audit
            and summary.keep_local == self.edit_record.keeps_local_noise
            and np.array_equal(summary.weights, expected_weights)
            and np.array_equal(state.result.table_weights, expected_weights)
        )

    def should_process(self, state: ImageState) -> bool:
        """Return whether the image of `state` is selected, or has a current result that lacks the edits.

        The second case propagates an edit to the spaces that are not selected.
        """
        return state.image.is_selected or (self.is_current(state) and not self.has_applied_edits(state))

    def update_image(self, state: ImageState, is_dry_run: bool) -> StatusUpdate:
        """Write the result of `state`, unless it is up to date or this is a dry run, and return its status."""
        image = state.image
        if state.is_complete and self.has_applied_edits(state):
            return StatusUpdate(image, SKIPPED, details=describe_inputs(state) if is_dry_run else ())
        if state.conflicting_path and not self.is_current(state) and not image.options.overwrite:
            raise OutputError(
                f"{state.conflicting_path} exists, and was computed from other inputs or settings, "
                "or by another version. Use `overwrite` to replace it."
            )
        if is_dry_run:
            return StatusUpdate(image, READY, details=describe_inputs(state))
        return StatusUpdate(image, DONE, details=self.write_result(state))

    def write_result(self, state: ImageState) -> list[str]:
        """Clean the image of `state`, fitting the acquisition first if necessary, and return the result's warnings."""
        image = state.image
        is_primary = state is self.fitted_states[0]
        has_report = self.is_current(state) and "report" in state.sidecar.get("Files", ())
        options = replace(
            image.options,
            overwrite=True,
            report=has_report or (image.options.report and image.is_selected),
            edit_record=image.edit_record_path,
        )
        run_inputs = state.run_inputs.with_provenance({FINGERPRINT: self.compute_fingerprint(state)})
        if self.fit is None and is_primary and len(self.fitted_states) == 1 and self.has_no_edits():
            self.fit = extract_decomposition(denoising.denoise(run_inputs, image.output_path, image.settings, options))
            self.edit_record = ManualClassification.from_summary(self.fit.summary)
            return self.fit.summary.warnings

        if self.fit is None:
            fitted_inputs = [fitted_state.run_inputs for fitted_state in self.fitted_states]
            self.fit = denoising.fit_decomposition(fitted_inputs, image.settings, options)
        if self.edit_record is None:
            self.edit_record = self.collect_edits(self.fit)
        primary_name = self.primary_image.bold_path.name
        summary = replace(self.fit.summary, input=primary_name, fitted_to=None if is_primary else primary_name)
        edited_fit = replace(self.fit, summary=summary, edit_record=self.edit_record)
        run_inputs = replace(reuse_fit_inputs(run_inputs, summary), needs_mesh=is_primary)
        return clean_run("denoise", run_inputs, edited_fit, image.output_path, options).summary.warnings


def process_acquisition(acquisition: Acquisition, dry_run: bool = False) -> list[StatusUpdate]:
    """Update the results of `acquisition`, and return the status of each image that is selected or has new edits.

    If another job is processing the acquisition, wait for it, so that its results are skipped.
    """
    if dry_run:
        return update_acquisition(acquisition, dry_run)
    # The lock is named after the shared table, because the jobs of every `desc` write that table.
    shared_path = acquisition[0].shared_table_path or acquisition[0].edit_record_path
    with locking.hold_lock(shared_path.with_name(f".{shared_path.name}.lock")):
        return update_acquisition(acquisition, dry_run)


def update_acquisition(acquisition: Acquisition, is_dry_run: bool) -> list[StatusUpdate]:
    """Inspect the images of `acquisition`, update their results and return their statuses, without locking."""
    fitted_images = select_fitted_images(acquisition)
    inspections = {
        image.bold_path: capture_failure(image, partial(inspect_image, image))
        for image in acquisition
        if image.is_selected or image.get_output_path("sidecar").exists() or image in fitted_images
    }
    states = [inspection for inspection in inspections.values() if isinstance(inspection, ImageState)]
    input_failures = [
        inspection
        for inspection in inspections.values()
        if isinstance(inspection, StatusUpdate) and inspection.image.is_selected
    ]

    task = create_task([inspections[image.bold_path] for image in fitted_images], states)
    if isinstance(task, StatusUpdate):
        selected_images = [state.image for state in states if state.image.is_selected]
        return input_failures + [make_failure_update(image, str(task.error)) for image in selected_images]

    updates = [
        capture_failure(state.image, partial(task.update_image, state, is_dry_run))
        for state in states
        if task.should_process(state)
    ]
    first_success = next((update for update in updates if update.status in (DONE, SKIPPED)), None)
    if first_success and not is_dry_run:
        failure = capture_failure(first_success.image, partial(write_shared_outputs, acquisition, task.edit_record))
        if failure:
            updates[updates.index(first_success)] = failure
    return input_failures + updates


def create_task(
    fitted_inspections: Sequence[ImageState | StatusUpdate], states: Sequence[ImageState]
) -> AcquisitionTask | StatusUpdate:
    """Return the task that updates `states`, or the first failure that prevents the fit.

    `fitted_inspections` has the state, or the failure, of each image that the components are fitted to.
    """
    for inspection in fitted_inspections:
        if isinstance(inspection, StatusUpdate):
            return inspection
    fitted_states = cast(Sequence[ImageState], fitted_inspections)
    return capture_failure(fitted_states[0].image, partial(AcquisitionTask, fitted_states, states))


def write_shared_outputs(acquisition: Acquisition, edit_record: ManualClassification | None) -> None:
    """Write the edit record, and copy the best-ranked image's confounds table to fMRIPrep's table name.

    The edit record is written even if no image changed, because it lists the label files that were read.
    """
    primary_image = acquisition[0]
    if edit_record is not None:
        write_json(primary_image.edit_record_path, edit_record.to_json())
    if primary_image.shared_table_path is None:
        return
    for desc, image in product(SHARED_TABLE_DESCS, acquisition):
        stem = get_stem(image.output_path.with_name(get_output_name(image.bold_path, desc)))
        if sidecar := try_read_json(filenames.get_output_path(stem, "sidecar")):
            if not migrations.has_shared_confounds_only(sidecar):
                confounds_table.copy_table(stem, primary_image.shared_table_path)
            return


def describe_inputs(state: ImageState) -> list[str]:
    """Return the lines that a dry run prints for an image: its TR, its estimated memory and its input notes."""
    timing = state.run_inputs.timing
    memory_mib = estimate_image_memory(state.image) / BYTES_PER_MIB
    return [f"TR {timing.tr_s:g} s ({timing.origin}), memory about {memory_mib:.0f} MiB", *state.image.inputs.notes]


def record_failure(image: StudyImage, message: str | None) -> None:
    """Write `message` to the failure file of `image` for the group report, or remove that file if it is None."""
    path = image.get_output_path("failure")
    with suppress(OSError, OutputError):
        if message is None:
            path.unlink()
        else:
            write_json(path, {"Input": image.bold_path.name, "Error": message})
