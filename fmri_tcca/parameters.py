"""Records that declare every user option, with its default, bounds and help text.

This module imports no large library eagerly, so that `--help` starts quickly.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import pandas as pd
lazy from nibabel.filebasedimages import FileBasedImage
lazy from numpy.typing import ArrayLike, NDArray

from fmri_tcca.errors import InputError
from fmri_tcca.options import (
    OptionType,
    PathLike,
    declare_option,
    require_path,
    require_range,
    to_number,
    to_tuple,
    validate_record,
)

type ImageLike = PathLike | FileBasedImage | list[PathLike | FileBasedImage]
type MaskLike = ImageLike | NDArray[Any]
type TableLike = PathLike | pd.DataFrame | ArrayLike
type ProgressCallback = Callable[[str, float], None]

DENOISE_METHODS = ("temporal", "spatial")
DECOMPOSE_METHODS = (*DENOISE_METHODS, "pca", "pls", "continuum", "ica")
REGRESS_METHODS = ("ols", "pcr", "pls", "continuum")
ALPHA_SEARCHES = ("auto", "per-component")
MOTION_FORMATS = ("fsl", "spm", "afni", "hcp")
ARTEFACTS = ("spikes", "jerks", "shifts", "sway", "breathing", "pulse", "hum", "stripes", "ghost", "coil")

# These ranges include every BOLD sequence, but reject a value that is in milliseconds.
MIN_TR_S, MAX_TR_S = 0.02, 30.0
MIN_ECHO_TIME_S, MAX_ECHO_TIME_S = 1e-4, 0.5

MIN_VOLUMES, MAX_VOLUMES = 20, 20_000  # In a shorter run, the trend and components use all degrees of freedom.
MIN_VOXELS, MAX_GRID_VOXELS = 16, 2**26  # The maximum is a whole head at 0.5 mm resolution.
MAX_COMPONENTS = 200  # Classification time is cubic in the component count.
MAX_PARCELS = 2000  # Each connectivity matrix then has 4 million values.
MAX_SIMULATED_VALUES = 2**30  # A simulation of this many values uses 6 GiB.
MIN_DEGREES_OF_FREEDOM = 15  # This many must remain after regression and censoring.
DEFAULT_DESC = "tcca"
DEFAULT_ALPHA = 0.5  # This is halfway between PCA and CCA.
DEFAULT_THERMAL_STRENGTH = 0.88  # A value below 1 leaves independent noise in every voxel.
DEFAULT_LATENT_COUNTS = {"ols": 1, "pls": 3, "pcr": 10, "continuum": 3}

AT_LEAST_ZERO = (0, math.inf)
AT_LEAST_ONE = (1, math.inf)
TABLE_TYPE_NAME = "path, DataFrame or array"


@dataclass(frozen=True)
class Inputs:
    """The input images and tables of one run."""

    image: ImageLike
    mask: MaskLike | None = declare_option(
        None,
        OptionType.FILE,
        "Mask of the voxels to fit, on the grid of the run. Default: a mask of the whole head, not only the brain, "
        "estimated from the run.",
        python_type="path, nibabel image or array",
        python_help="An array must have the shape of one volume.",
    )
    confounds: TableLike | None = declare_option(
        None,
        OptionType.FILE,
        "fMRIPrep confounds table, which supplies the motion parameters, the dummy volumes and `confound_columns`.",
        group="auxiliary",
        python_type=TABLE_TYPE_NAME,
        python_help="By default, denoising regresses out all columns of an array.",
    )
    motion: TableLike | None = declare_option(
        None,
        OptionType.FILE,
        "Realignment parameters, used to report head motion and to censor volumes.",
        group="auxiliary",
        python_type=TABLE_TYPE_NAME,
        python_help="An array has shape (volume_count, 6): three translations in mm, then three rotations in radians, "
        "unless `motion_format` is set.",
    )
    events: TableLike | None = declare_option(
        None,
        OptionType.FILE,
        "BIDS events table, used to protect task-related signal from denoising and detrending.",
        group="auxiliary",
        python_type=TABLE_TYPE_NAME,
        python_help="An array has one row per event: onset and duration in seconds, and optionally the trial type.",
    )
    physio: Sequence[PathLike] = declare_option(
        (),
        OptionType.FILE,
        "BIDS physiological recording (_physio.tsv.gz, with its JSON sidecar); may be repeated. The noise that is "
        "locked to the cardiac and respiratory phases is removed (RETROICOR).",
        group="auxiliary",
        is_multiple=True,
    )
    censor_volumes: PathLike | Sequence[int] | None = declare_option(
        None,
        OptionType.INDICES,
        "Further volumes to censor: zero-based indices such as 3,7-9, or a file of indices, an AFNI censor file (.1D), "
        "spike regressors or a table with a keep column.",
        group="cleaning",
        metavar="LIST|FILE",
        python_type="str, path or sequence of int",
    )
    surface: Sequence[PathLike] = declare_option(
        (),
        OptionType.FILE,
        "Surface mesh that defines the vertex neighbours of CIFTI or GIFTI data; one per hemisphere.",
        group="auxiliary",
        is_multiple=True,
    )
    echoes: Sequence[ImageLike] = declare_option(
        (),
        OptionType.FILE,
        "Echoes of the run, all realigned with the same transforms. Their echo-time dependence distinguishes noise "
        "from BOLD signal.",
        group="echoes",
        is_multiple=True,
        metavar="FILE...",
        python_type="sequence of paths or nibabel images",
    )
    echo_times: Sequence[float] = declare_option(
        (),
        OptionType.NUMBER,
        "Echo times in seconds, one per echo. Default: EchoTime in the JSON sidecar of each echo.",
        group="echoes",
        is_multiple=True,
        metavar="SECONDS...",
    )
    atlas: Sequence[ImageLike] = declare_option(
        (),
        OptionType.FILE,
        "Label image, CIFTI dlabel or GIFTI label file in the space of the run. The time series of its parcels and "
        "their correlations are written. Repeat it to give one for each space.",
        group="parcels",
        is_multiple=True,
        python_type="path or nibabel image, or a sequence of them",
    )
    atlas_labels: TableLike | None = declare_option(
        None,
        OptionType.FILE,
        "BIDS table of the parcels, with the columns index and name. Default: the TSV file beside `atlas`, or else "
        "the names in it.",
        group="parcels",
        python_type="path or DataFrame",
    )
    metadata: Mapping[str, Any] | None = None  # overrides the JSON sidecar of the image
    extra_confounds: Sequence[PathLike] = ()  # tables of additional columns for `confounds`
    provenance: Mapping[str, Any] = frozendict()  # additional fields for the output sidecar
    notes: Sequence[str] = ()  # warnings from the discovery of these inputs

    def __post_init__(self) -> None:
        """Validate the options, and reject `echo_times` without `echoes`, or `atlas_labels` without `atlas`."""
        validate_record(self)
        if self.atlas_labels is not None and not self.atlas:
            raise InputError("`atlas_labels` requires `atlas`.")
        if self.echo_times and not self.echoes:
            raise InputError(
                f"`echo_times` requires `echoes`; got the times {format_values(self.echo_times)} and no echoes."
            )


@dataclass(frozen=True)
class Settings:
    """The parameters that affect the result, all of which are stored in the sidecar.

    None means that an optional step is disabled, or that the value is determined from the data.
    """

    tr: float | None = declare_option(
        None,
        OptionType.NUMBER,
        "Repetition time in seconds. Default: from the JSON sidecar, or else from the image header.",
        group="timing",
        bounds=(MIN_TR_S, MAX_TR_S),
        unit="seconds",
    )
    dummy_scans: int | None = declare_option(
        None,
        OptionType.INTEGER,
        "Number of initial volumes to exclude from the fit; they remain in the output. Default: detected.",
        group="timing",
        bounds=AT_LEAST_ZERO,
    )
    run_starts: Sequence[int] | None = declare_option(
        None,
        OptionType.INTEGER,
        "Zero-based indices of the volumes at which concatenated runs start; 0 for a single run. Default: detected.",
        group="timing",
        is_multiple=True,
        bounds=AT_LEAST_ZERO,
    )
    assume_bold: bool = declare_option(
        False,
        OptionType.BOOLEAN,
        "Treat the input as BOLD even if it appears to be ASL, interleaved echoes or phase data.",
        group="timing",
    )
    motion_format: str | None = declare_option(
        None,
        OptionType.TEXT,
        "Format of the motion parameters, for a file that is not named *.par, rp_*.txt, *.1D or "
        "Movement_Regressors*.txt.",
        choices=MOTION_FORMATS,
    )
    method: str = declare_option(
        "temporal",
        OptionType.TEXT,
        "CCA variant that unmixes and ranks the components: temporal correlates each volume with the previous one, "
        "and spatial correlates each voxel with its neighbours.",
        group="cleaning",
        choices=DENOISE_METHODS,
        all_choices=DECOMPOSE_METHODS,
    )
    components: int | None = declare_option(
        None,
        OptionType.INTEGER,
        "Number of components after PCA reduction. Default: 60 + volume count / 25, limited to 100, to 40% of the "
        "volume count and to voxel count / 8.",
        group="cleaning",
        bounds=(1, MAX_COMPONENTS),
        metavar="K",
    )
    lag: Sequence[int] = declare_option(
        (1,),
        OptionType.INTEGER,
        "Autocorrelation lag in volumes. With several lags, such as 1,2,3, the lagged covariances are averaged. "
        "Default: 1.",
        is_multiple=True,
        bounds=AT_LEAST_ONE,
        unit="volumes",
    )
    alpha: Sequence[float] = declare_option(
        (),
        OptionType.NUMBER,
        "Parameter of the continuum method: 0 is PCA and 1 is CCA. One value, or one per component. "
        f"Default: {DEFAULT_ALPHA}.",
        is_multiple=True,
        bounds=(0, 1),
    )
    keep_kinds: Sequence[str] = declare_option(
        (),
        OptionType.NAMES,
        "Keep all components in these artefact classes (the reason column of the metrics table), such as pulse,gain. "
        "The class local is the noise within slices, which pulse, fast and stripes also keep.",
        group="cleaning",
        metavar="CLASSES",
        flags=("--keep-kinds", "--keep-kind"),
    )
    keep_trend: bool | None = declare_option(
        None,
        OptionType.BOOLEAN,
        "Retain or remove the linear and quadratic trend. Detrending also removes a monotonic response, such as a "
        "drug effect. Default: retained, unless `high_pass` is set.",
        group="cleaning",
        flags=("--keep-trend/--detrend",),
    )
    high_pass: float | None = declare_option(
        None,
        OptionType.NUMBER,
        "High-pass filter cutoff as a period in seconds, such as 128. A value below 1 is a frequency in Hz.",
        group="cleaning",
        bounds=(1e-6, 1e6),
        unit="seconds",
    )
    low_pass: float | None = declare_option(
        None,
        OptionType.NUMBER,
        "Low-pass filter cutoff in Hz, such as 0.1. Do not use it before a GLM.",
        group="cleaning",
        bounds=(0.001, 25),
        unit="Hz",
    )
    global_signal: bool = declare_option(
        False, OptionType.BOOLEAN, "Also regress out the global signal (the mean over the brain).", group="cleaning"
    )
    censor: float | None = declare_option(
        None,
        OptionType.NUMBER,
        "Framewise displacement threshold in mm. Volumes above it are excluded from the fit, interpolated and listed "
        "as censored.",
        group="cleaning",
        bounds=(0.001, 100),
        unit="mm",
    )
    censor_dvars: float | None = declare_option(
        None,
        OptionType.NUMBER,
        "Also censor the volumes whose standardised DVARS exceeds this threshold, such as 1.5. DVARS is the std_dvars "
        "column of `confounds`, or else it is measured in the input.",
        group="cleaning",
        bounds=(0.5, 10),
        metavar="THRESHOLD",
    )
    censor_padding: int = declare_option(
        0,
        OptionType.INTEGER,
        "Number of volumes to censor on each side of a censored volume.",
        group="cleaning",
        bounds=(0, 100),
        unit="volumes",
    )
    motion_filter: Sequence[float] | None = declare_option(
        None,
        OptionType.NUMBER,
        "Respiratory band in breaths per minute, such as 12,20. It is removed from the motion parameters before the "
        "framewise displacement is computed.",
        group="cleaning",
        is_multiple=True,
        bounds=(4, 100),
        unit="breaths per minute",
        metavar="LOW,HIGH",
        python_type="pair of float",
    )
    min_duration: float | None = declare_option(
        None,
        OptionType.NUMBER,
        "Minimum duration in seconds without dummy, outlier and censored volumes. A shorter run fails.",
        group="cleaning",
        bounds=AT_LEAST_ZERO,
        unit="seconds",
    )
    head_radius: float | None = declare_option(
        None,
        OptionType.NUMBER,
        "Head radius in mm, which converts rotations to framewise displacement. Default: use the "
        "framewise_displacement column of `confounds` unchanged, or else a radius of 50.",
        group="cleaning",
        bounds=(1, 200),
        unit="mm",
    )
    confound_columns: Sequence[str] = declare_option(
        (),
        OptionType.NAMES,
        "Confound columns to regress out in full, in the same step as the noise components, such as "
        "csf,white_matter,'trans_*'. With `physio`, they may include heart_rate and respiration_volume.",
        group="cleaning",
    )
    thermal: bool = declare_option(
        False,
        OptionType.BOOLEAN,
        "Also reduce thermal noise. This attenuates weak activation, so it is off by default.",
        group="cleaning",
    )
    thermal_strength: float = declare_option(
        DEFAULT_THERMAL_STRENGTH,
        OptionType.NUMBER,
        "Fraction of the thermal noise amplitude to remove, from 0 to 1. Requires `thermal`.",
        group="cleaning",
        bounds=(0, 1),
    )

    def __post_init__(self) -> None:
        """Validate the options and their combinations, and resolve the default of `keep_trend`."""
        validate_record(self)
        if self.keep_trend is None:
            object.__setattr__(self, "keep_trend", self.high_pass is None)
        if not self.lag:
            raise InputError("`lag` must contain at least one value, of 1 volume or more; got no values.")
        if self.alpha and self.method != "continuum":
            raise InputError(f"`alpha` requires `method` continuum; got {self.method}.")
        if len(self.alpha) > 1 and self.components not in (None, len(self.alpha)):
            raise InputError(
                f"`alpha` must have 1 value, or one per component (`components` is {self.components}); "
                f"got {len(self.alpha)} values."
            )
        if self.low_pass and self.high_pass_s and self.low_pass <= 1 / self.high_pass_s:
            raise InputError(
                f"`low_pass` must be above the `high_pass` cutoff of {1 / self.high_pass_s:g} Hz, "
                f"or the passband is empty; got {self.low_pass:g} Hz."
            )
        if self.motion_filter and (len(self.motion_filter) != 2 or self.motion_filter[0] >= self.motion_filter[1]):
            raise InputError(
                "`motion_filter` must be two ascending rates in breaths per minute; "
                f"got {format_values(self.motion_filter)}."
            )
        if self.thermal_strength != DEFAULT_THERMAL_STRENGTH and not self.thermal:
            raise InputError(f"`thermal_strength` requires `thermal`; got {self.thermal_strength:g} without it.")

    @property
    def high_pass_s(self) -> float | None:
        """The high-pass cutoff as a period in seconds, or None. A `high_pass` below 1 is a frequency in Hz."""
        if self.high_pass is None or self.high_pass >= 1:
            return self.high_pass
        return 1 / self.high_pass


@dataclass(frozen=True)
class ExecutionOptions:
    """The options for additional outputs, existing outputs and resource use, which are not stored as settings."""

    report: bool = declare_option(
        False, OptionType.BOOLEAN, "Also write an HTML report, STEM_report.html.", group="review"
    )
    melodic: Path | None = declare_option(
        None,
        OptionType.DIRECTORY,
        "Also write a MELODIC-format directory for FSLeyes. Its name should end in .ica.",
        group="review",
    )
    audit: bool = declare_option(
        False, OptionType.BOOLEAN, "Also measure signal retention and artefact removal in each run."
    )
    discard_edits: bool = declare_option(
        False, OptionType.BOOLEAN, "Discard manual label edits and use the automatic classification."
    )
    overwrite: bool = declare_option(
        False, OptionType.BOOLEAN, "Overwrite existing outputs. Inputs are never overwritten.", group="execution"
    )
    threads: int | None = declare_option(
        None,
        OptionType.INTEGER,
        "Number of threads. Default: the cores allowed by CPU affinity, the CPU quota and OMP_NUM_THREADS, at most 8.",
        group="execution",
        bounds=AT_LEAST_ONE,
    )
    progress: ProgressCallback | None = declare_option(
        None,
        OptionType.OBJECT,
        "Callback that receives the name of the current stage and its completed fraction, from 0 to 1.",
        python_type="callable",
    )
    memory_limit: int | None = None  # bytes; for a limit that the operating system does not report
    edit_record: Path | None = None  # overrides the default edit record path; always overwritten

    def __post_init__(self) -> None:
        """Validate the options."""
        validate_record(self)

    def report_progress(self, stage_name: str, completed_fraction: float) -> None:
        """Pass `stage_name` and its `completed_fraction`, from 0 to 1, to the `progress` callback if there is one."""
        if self.progress is not None:
            self.progress(stage_name, completed_fraction)


@dataclass(frozen=True)
class Edits:
    """The options of `apply`, with the label edits in the order in which they are applied."""

    edits: PathLike | Mapping[str, Any] | None = declare_option(
        None,
        OptionType.OBJECT,
        "Edit record that replaces the stored one.",
        python_type="path or dict",
    )
    discard_edits: bool = declare_option(
        False, OptionType.BOOLEAN, "Discard the stored edits and start from the automatic classification."
    )
    labels: PathLike | None = declare_option(
        None, OptionType.FILE, "FSLeyes or FIX label file that replaces the stored labels."
    )
    keep_kinds: Sequence[str] = declare_option(
        (),
        OptionType.NAMES,
        "Keep all components that were automatically assigned to these artefact classes, except those listed in "
        "`noise`. The class local is the noise within slices, which pulse, fast and stripes also keep.",
        metavar="CLASSES",
        flags=("--keep-kinds", "--keep-kind"),
    )
    noise: Sequence[str] = declare_option(
        (),
        OptionType.TEXT,
        "One-based indices of components to remove in full, such as 1,4,7-9.",
        is_multiple=True,
        metavar="LIST",
        python_type="str or iterable of int",
    )
    keep: Sequence[str] = declare_option(
        (),
        OptionType.TEXT,
        "One-based indices of components to keep, regardless of their labels.",
        is_multiple=True,
        metavar="LIST",
        python_type="str or iterable of int",
    )
    other_space: bool = declare_option(
        False,
        OptionType.BOOLEAN,
        "The input is another space, hemisphere or echo of the acquisition that was fitted. The match is verified.",
    )

    def __post_init__(self) -> None:
        """Validate the options, and require `labels` to be a path."""
        validate_record(self)
        if self.labels is not None:
            require_path("labels", self.labels)


@dataclass(frozen=True)
class Scheduling:
    """The options that distribute the runs of a study over cores, workers and shards."""

    dry_run: bool = declare_option(
        False,
        OptionType.BOOLEAN,
        "List the files, TR, estimated memory and problems of each run, without writing anything.",
    )
    jobs: int | None = declare_option(
        None,
        OptionType.INTEGER,
        "Maximum number of runs to process in parallel. Default: as many as the cores and memory allow, which is also "
        "the upper limit.",
        bounds=AT_LEAST_ONE,
        python_help="Each job runs in a thread.",
    )
    nprocs: int | None = declare_option(
        None, OptionType.INTEGER, "Total number of cores to use.", bounds=AT_LEAST_ONE, flags=("--nprocs", "--n_cpus")
    )
    scheduler: str | None = declare_option(
        None,
        OptionType.TEXT,
        "Address of a Dask scheduler whose workers process the runs. They must have access to the same file paths.",
        metavar="ADDRESS",
    )
    shard: tuple[int, int] = declare_option(
        (1, 1),
        OptionType.OBJECT,
        "Process every Nth run, starting at the one-based index I, as one task of a job array.",
        python_type="tuple of int (I, N)",
    )
    in_threads: bool = False  # The API uses threads, because worker processes would import the caller's script again.

    def __post_init__(self) -> None:
        """Validate the options, and require the shard index to be from 1 to the shard count."""
        validate_record(self)
        object.__setattr__(self, "shard", tuple(to_number("shard", value, int) for value in self.shard))
        require_range("shard", self.shard[0], (1, self.shard[-1]))


@dataclass(frozen=True)
class Selection:
    """The options that select runs and their associated files from a BIDS dataset."""

    participants: Sequence[str] = declare_option(
        (),
        OptionType.TEXT,
        "Participant labels to process, with or without the sub- prefix.",
        is_multiple=True,
        metavar="LABEL...",
        flags=("--participant-label", "--participant_label"),
    )
    sessions: Sequence[str] = declare_option(
        (),
        OptionType.TEXT,
        "Session labels to process.",
        is_multiple=True,
        metavar="LABEL...",
        flags=("--session-label", "--session_label"),
    )
    task: Sequence[str] = declare_option(
        (), OptionType.TEXT, "Task to process; may be repeated.", is_multiple=True, metavar="NAME"
    )
    space: Sequence[str] = declare_option(
        (), OptionType.TEXT, "Output space to process; may be repeated.", is_multiple=True, metavar="NAME"
    )
    bids_filter_file: PathLike | None = declare_option(
        None, OptionType.FILE, 'JSON file with the BIDS entities to select under the key "bold", as for fMRIPrep.'
    )
    raw_dir: Path | None = declare_option(
        None,
        OptionType.DIRECTORY,
        "Raw BIDS dataset that contains the events files and recordings. Default: located from the input dataset.",
    )
    physio: bool = declare_option(
        False,
        OptionType.BOOLEAN,
        "Find each run's physiological recordings in the raw dataset, and remove the noise that is locked to the "
        "cardiac and respiratory phases (RETROICOR).",
    )
    no_events: bool = declare_option(False, OptionType.BOOLEAN, "Ignore the events files.")
    no_echoes: bool = declare_option(
        False, OptionType.BOOLEAN, "Do not use the individual echoes of a multi-echo run for classification."
    )
    extra_confounds: Path | None = declare_option(
        None,
        OptionType.DIRECTORY,
        "Directory of additional confounds tables, such as cardiac regressors, named *_desc-LABEL_timeseries.tsv.",
    )

    def __post_init__(self) -> None:
        """Validate the options."""
        validate_record(self)


@dataclass(frozen=True)
class RegressionSettings:
    """The parameters of the model that `regress` fits."""

    method: str = declare_option(
        "pls", OptionType.TEXT, "Regression method, which determines the latent variables.", choices=REGRESS_METHODS
    )
    components: int | None = declare_option(
        None,
        OptionType.INTEGER,
        "Number of latent variables. Default: 1 for ols, 10 for pcr, otherwise 3.",
        bounds=(1, MAX_COMPONENTS),
    )
    alpha: str | Sequence[float] | None = declare_option(
        None,
        OptionType.OBJECT,
        "Parameter of the continuum method: 0 is PCR, 0.5 is PLS and 1 is OLS. One value, one per latent variable, "
        "auto (the default) or per-component.",
        python_type='float, sequence of float, "auto" or "per-component"',
    )

    def __post_init__(self) -> None:
        """Validate the options, and convert a numeric `alpha` to a tuple of floats."""
        validate_record(self)
        if not isinstance(self.alpha, str | None):
            alphas = tuple(to_number("alpha", value, float) for value in to_tuple(self.alpha))
            object.__setattr__(self, "alpha", alphas)
        if self.alpha is not None and self.method != "continuum":
            raise InputError(f"`alpha` requires `method` continuum; got {self.method}.")
        if isinstance(self.alpha, str | None):
            is_valid = self.alpha in (None, *ALPHA_SEARCHES)
        else:
            is_in_range = all(0 <= value <= 1 for value in self.alpha)
            is_valid = is_in_range and len(self.alpha) in (1, self.component_count)
        if not is_valid:
            raise InputError(
                "`alpha` must be auto, per-component, one value from 0 to 1, or one such value for each of the "
                f"{self.component_count} components; got {self.alpha!r}."
            )

    @property
    def component_count(self) -> int:
        """The number of latent variables: `components`, else the length of a multi-value `alpha`, else the default."""
        if self.components:
            return self.components
        if not isinstance(self.alpha, str | None) and len(self.alpha) > 1:
            return len(self.alpha)
        return DEFAULT_LATENT_COUNTS[self.method]


@dataclass(frozen=True)
class SimulationSettings:
    """The parameters of a simulated run."""

    seed: int = declare_option(
        0, OptionType.INTEGER, "Random seed for the anatomy and the noise.", bounds=AT_LEAST_ZERO
    )
    shape: tuple[int, int, int] = declare_option(
        (40, 48, 36),
        OptionType.INTEGER,
        "Grid size in voxels. Default: 40 48 36.",
        is_multiple=True,
        bounds=(8, math.inf),
        unit="voxels along each axis",
        metavar="X Y Z",
        python_type="tuple of three int",
    )
    volumes: int = declare_option(180, OptionType.INTEGER, "Number of volumes.", bounds=(MIN_VOLUMES, MAX_VOLUMES))
    tr: float = declare_option(
        2.0, OptionType.NUMBER, "Repetition time in seconds.", bounds=(MIN_TR_S, MAX_TR_S), unit="seconds"
    )
    thermal_noise: float = declare_option(
        1.0, OptionType.NUMBER, "Thermal noise level, as a percentage of the grey matter intensity.", bounds=(0, 100)
    )
    movement: float = declare_option(
        2.0,
        OptionType.NUMBER,
        "Head motion scale: 1 is a low-motion adult, and 3 is a high-motion adult.",
        bounds=(0, 100),
    )
    task: bool = declare_option(
        True,
        OptionType.BOOLEAN,
        "Simulate a task run, in which one network follows a block design, or a resting-state run.",
        flags=("--task/--rest",),
    )
    scalp: bool = declare_option(False, OptionType.BOOLEAN, "Add a scalp to the simulated head.")
    artefacts: Sequence[str] = declare_option(
        (),
        OptionType.TEXT,
        'Add this artefact, at 0.7% of the grey matter intensity; may be repeated. "jerks" is spin history, "shifts" '
        'is abrupt motion, "sway" is slow motion, and "hum" is narrowband interference.',
        is_multiple=True,
        choices=ARTEFACTS,
        flags=("--artefact",),
    )
    echo_times: Sequence[float] = declare_option(
        (),
        OptionType.NUMBER,
        "Also simulate an echo at each of these echo times, in seconds. The run is then the combination of the echoes.",
        is_multiple=True,
        metavar="SECONDS...",
    )

    def __post_init__(self) -> None:
        """Validate the options, the number of axes in `shape`, and the echo times."""
        validate_record(self)
        if len(self.shape) != 3:
            raise InputError(f"`shape` must have 3 values, one voxel count per axis; got {len(self.shape)}.")
        if len(self.echo_times) == 1:
            raise InputError("`echo_times` must have at least 2 values; got 1.")
        if self.echo_times:
            require_echo_times(self.echo_times)


def format_values(values: Sequence[float]) -> str:
    """Return `values` as comma-separated text for an error message."""
    return ", ".join(f"{value:g}" for value in values)


def require_echo_times(times_s: Sequence[float]) -> None:
    """Raise `InputError` unless the echo times `times_s` are distinct and plausible as seconds."""
    times_text = format_values(times_s)
    if max(times_s) > MAX_ECHO_TIME_S:
        raise InputError(
            f"Echo times must be at most {MAX_ECHO_TIME_S:g} s; got {times_text}, which appear to be milliseconds. "
            "Specify them in seconds, such as 0.03."
        )
    has_duplicates = len(set(times_s)) < len(times_s)
    if has_duplicates or not all(time_s >= MIN_ECHO_TIME_S for time_s in times_s):
        raise InputError(
            f"Echo times must be distinct and at least {MIN_ECHO_TIME_S:g} s; got {times_text}. "
            "Specify them in seconds."
        )


def is_bids_label(text: str) -> bool:
    """Return whether `text` is a valid BIDS label, which consists of ASCII letters and digits."""
    return text.isascii() and text.isalnum()
