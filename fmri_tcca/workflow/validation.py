"""Validate a run's header, metadata and tables before its image data is read."""

from collections.abc import Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.images import masks
from fmri_tcca.io.images.echoes import Echo, read_echo_headers
from fmri_tcca.io.images.reader import ImageReader, list_image_files, read_header, require_complete_file, require_series
from fmri_tcca.io.images.timing import Timing, find_timing, read_sidecar
from fmri_tcca.io.paths import filter_paths
from fmri_tcca.io.tables.regressors import InputConfounds
from fmri_tcca.method import drift
from fmri_tcca.method.classification import labelling
from fmri_tcca.method.preprocessing import censoring
from fmri_tcca.method.run_context import Regressors
from fmri_tcca.method.volumes import VolumeSelection
from fmri_tcca.parameters import MIN_DEGREES_OF_FREEDOM, Inputs, Settings
from fmri_tcca.workflow import limits
from fmri_tcca.workflow.regressors import read_run_tables
lazy from fmri_tcca.io.images.atlas import AtlasSource, MappedAtlas, select_atlas

DURATION_DECIMALS = 6  # so that rounding error cannot reject a run of exactly the minimum duration


@dataclass(frozen=True)
class RunInputs:
    """The validated inputs of one run: everything that is known before its image data is read."""

    inputs: Inputs
    reader: ImageReader
    timing: Timing
    mask: Array | None  # shape (grid_voxel_count,); None for an automatic mask
    dummy_count: int | None  # None if the dummy volumes are to be detected
    regressors: Regressors  # one row for each volume of the file, including the dummy volumes
    metadata: Mapping[str, Any]
    run_starts: Sequence[int] | None = None  # volume indices in the file; None if they are to be detected
    volume_selection: VolumeSelection | None = None  # from an earlier fit; overrides `dummy_count` and `run_starts`
    confounds: InputConfounds | None = None  # all columns of the input table, for the output table
    needs_mesh: bool = True  # only a fit needs the neighbours on a surface
    assume_bold: bool = False
    echoes: Sequence[Echo] = ()  # only a fit reads them
    echo_times_s: Sequence[float] = ()  # of the echoes that the fit uses
    displacement_from: str | None = None  # see `Summary.displacement_from`
    has_brain_mask: bool = False  # whether `mask` is the user's, and not the stored automatic mask of the head
    atlas: AtlasSource | MappedAtlas | None = None  # It is already mapped if it comes from a stored result.

    @property
    def is_labelled_bold(self) -> bool:
        """Whether the file name or the sidecar identifies the image as a BIDS BOLD run."""
        return "_bold." in Path(self.reader.name).name or "TaskName" in self.metadata

    def estimate_memory(
        self, settings: Settings, voxel_count: float, copy_count: int = 1, parcel_count: int = 0
    ) -> int:
        """Return the peak memory in bytes for a mask of `voxel_count` voxels and `copy_count` copies of the series."""
        is_flagged = censoring.find_flagged_volumes(self.regressors, settings, [slice(0, self.reader.volume_count)])
        table_column_count = 0 if self.confounds is None else len(self.confounds.columns)
        factors = limits.MemoryFactors(
            voxel_count=voxel_count,
            copy_count=copy_count,
            parcel_count=parcel_count,
            has_echoes=bool(self.echoes),
            has_recordings=bool(self.regressors.phases),
            tr_s=self.timing.tr_s,
            censored_count=int(is_flagged.sum()),
            confound_column_count=table_column_count + count_columns(self.regressors.confounds),
        )
        return limits.estimate_memory(self.reader, settings, factors)

    def with_provenance(self, fields: Mapping[str, Any]) -> RunInputs:
        """Return a copy that also records `fields` in the output sidecar."""
        provenance = {**self.inputs.provenance, **fields}
        return replace(self, inputs=replace(self.inputs, provenance=provenance))

    def list_paths(self) -> list[Path]:
        """Return the path of every input image and table, without duplicates. The run's image is first."""
        inputs = self.inputs
        sources = [
            inputs.image,
            inputs.mask,
            inputs.confounds,
            inputs.motion,
            inputs.events,
            *filter_paths(inputs.censor_volumes),
            *inputs.physio,
            *inputs.surface,
            *inputs.extra_confounds,
            *inputs.echoes,
            *inputs.atlas,
            *filter_paths(self.atlas.table if inputs.atlas and isinstance(self.atlas, AtlasSource) else None),
            self.reader.image,
        ]
        paths = (path for source in sources for path in list_image_files(source))
        return list(dict.fromkeys(paths))


def validate_inputs(inputs: Inputs, settings: Settings) -> RunInputs:
    """Read the header, the mask and the tables of a run, and make every check that does not need its image data."""
    labelling.validate_keep_kinds(settings.keep_kinds)
    reader = read_header(inputs.image)
    metadata = validate_image(reader, inputs, settings.assume_bold)
    volume_count = reader.volume_count
    timing = find_timing(reader, settings.tr, metadata)
    echoes = read_echo_headers(inputs.echoes, inputs.echo_times, reader) if inputs.echoes else []
    mask = None if inputs.mask is None else masks.read_mask(inputs.mask, reader)

    tables = read_run_tables(reader, inputs, settings, timing)
    regressors = tables.regressors
    require_duration(reader, settings, timing.tr_s, volume_count)
    require_degrees_of_freedom(reader, settings, timing.tr_s, regressors, np.ones(volume_count, bool))
    last_run_start = max(settings.run_starts or [0])
    if last_run_start >= volume_count:
        raise InputError(
            f"`run_starts` must be at most {volume_count - 1} ({reader.name} has {volume_count} volumes, counted "
            f"from 0); got {last_run_start}."
        )

    run_inputs = RunInputs(
        inputs=replace(inputs, notes=[*inputs.notes, *tables.warnings]),
        reader=reader,
        timing=timing,
        mask=mask,
        dummy_count=tables.dummy_count if settings.dummy_scans is None else settings.dummy_scans,
        regressors=regressors,
        metadata=metadata,
        run_starts=settings.run_starts,
        confounds=tables.confounds,
        assume_bold=settings.assume_bold,
        echoes=echoes,
        echo_times_s=[echo.time_s for echo in echoes],
        displacement_from=tables.displacement_from,
        has_brain_mask=mask is not None,
        atlas=select_run_atlas(inputs, reader),
    )
    require_minimum_memory(run_inputs, settings)
    return run_inputs


def select_run_atlas(inputs: Inputs, reader: ImageReader) -> AtlasSource | None:
    """Return the atlas in `inputs` that is in the space of the run in `reader`, or None if `inputs` has none."""
    return select_atlas(inputs.atlas, inputs.atlas_labels, reader) if inputs.atlas else None


def validate_image(reader: ImageReader, inputs: Inputs, assume_bold: bool) -> Mapping[str, Any]:
    """Check that the image in `reader` is a complete BOLD series of a supported size, and return its metadata.

    The metadata are `inputs.metadata` if that is given, and otherwise the content of the JSON sidecar.
    """
    require_series(reader)
    require_complete_file(reader)
    limits.require_size(reader)
    metadata = read_sidecar(reader) if inputs.metadata is None else inputs.metadata
    if not assume_bold:
        require_bold(reader, metadata)
    return metadata


def require_minimum_memory(run_inputs: RunInputs, settings: Settings) -> None:
    """Raise `LimitError` if the run cannot fit in memory. Without a mask, assume the smallest plausible brain."""
    reader = run_inputs.reader
    mask = run_inputs.mask
    voxel_count = limits.MIN_BRAIN_FRACTION * reader.voxel_count if mask is None else int(mask.sum())
    limits.require_memory(reader, run_inputs.estimate_memory(settings, voxel_count))


def require_bold(reader: ImageReader, metadata: Mapping[str, Any]) -> None:
    """Raise `InputError` if the file name or `metadata` identifies the image as a phase image or an ASL series."""
    filename = Path(reader.name).name
    if "_part-phase" in filename or metadata.get("Units") == "rad":
        raise InputError(f"{reader.name} is a phase image. Give the magnitude image.")
    if "_asl." in filename or "ArterialSpinLabelingType" in metadata:
        raise InputError(
            f"{reader.name} is an ASL series, whose signal would be classified as noise. Give a BOLD series."
        )


def require_duration(reader: ImageReader, settings: Settings, tr_s: float, usable_count: int) -> None:
    """Raise `InputError` if `usable_count` volumes last less than `settings.min_duration`."""
    duration_s = round(usable_count * tr_s, DURATION_DECIMALS)
    if settings.min_duration and duration_s < settings.min_duration:
        raise InputError(
            f"{reader.name} retains only {duration_s:g} s ({usable_count} of {reader.volume_count} volumes), and "
            f"`min_duration` is {settings.min_duration:g} s. Exclude the run, or censor fewer volumes."
        )


def require_degrees_of_freedom(
    reader: ImageReader, settings: Settings, tr_s: float, regressors: Regressors, is_usable: Array
) -> None:
    """Raise `InputError` if the regressors, the filters and censoring leave a run too few degrees of freedom.

    `is_usable` has shape (volume_count,). Neither the nuisance regressors nor the task regressors may outnumber half
    of the usable volumes.
    """
    usable_count = int(is_usable.sum())
    band_start, band_stop = drift.compute_band_edges(len(is_usable), tr_s, settings.high_pass_s, settings.low_pass)
    confound_count = count_columns(regressors.confounds)
    nuisance_count = confound_count + band_start - 1
    max_regressor_count = usable_count // 2
    for regressor_count, remedy in (
        (nuisance_count, "Select fewer `confound_columns`, or give `high_pass` a longer period."),
        (count_columns(regressors.task), "Give `events` with fewer trial types."),
    ):
        if regressor_count > max_regressor_count:
            raise InputError(
                f"{reader.name} has {usable_count} usable volumes, too few for {regressor_count} regressors; "
                f"the maximum is {max_regressor_count}. {remedy}"
            )
    drift_count = max(band_start, drift.TREND_DEGREE + 1)
    degrees_of_freedom = min(usable_count, band_stop) - drift_count - confound_count - settings.global_signal
    if degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
        raise InputError(
            f"{reader.name} would be left with {max(degrees_of_freedom, 0)} degrees of freedom; the minimum is "
            f"{MIN_DEGREES_OF_FREEDOM}. Censor fewer volumes, increase `low_pass`, or select fewer `confound_columns`."
        )


def count_columns(matrix: Array | None) -> int:
    """Return the number of columns of `matrix`, or 0 if it is None."""
    return 0 if matrix is None else int(matrix.shape[1])
