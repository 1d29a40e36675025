"""Public functions that process a single run.

Each function builds its parameter records from `locals()`, so a local variable must not be named after a record field.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fmri_tcca.api.docstrings import document_parameters, select_array_confounds
from fmri_tcca.evaluation.strength import DEFAULT_ARTEFACT_VARIANCE
from fmri_tcca.options import PathLike, build_record, get_declared_options, to_number, to_path, to_tuple
from fmri_tcca.parameters import (
    DEFAULT_THERMAL_STRENGTH,
    Edits,
    ExecutionOptions,
    ImageLike,
    Inputs,
    MaskLike,
    ProgressCallback,
    RegressionSettings,
    Settings,
    SimulationSettings,
    TableLike,
)
from fmri_tcca.workflow import denoising
from fmri_tcca.workflow.result import Result, emit_run_warnings, extract_decomposition
from fmri_tcca.workflow.validation import validate_inputs
lazy from fmri_tcca.evaluation.simulation import Simulation, simulate_run
lazy from fmri_tcca.workflow import analyses, combining
lazy from fmri_tcca.workflow.analyses import Regression
lazy from fmri_tcca.workflow.apply import apply_decomposition
lazy from fmri_tcca.workflow.combining import Combined


@document_parameters(Inputs, Settings, ExecutionOptions)
def denoise(
    image: ImageLike,
    out: PathLike | None = None,
    *,
    mask: MaskLike | None = None,
    tr: float | None = None,
    dummy_scans: int | None = None,
    run_starts: Sequence[int] | None = None,
    assume_bold: bool = False,
    confounds: TableLike | None = None,
    motion: TableLike | None = None,
    motion_format: str | None = None,
    events: TableLike | None = None,
    physio: PathLike | Sequence[PathLike] | None = None,
    surface: PathLike | Sequence[PathLike] | None = None,
    echoes: Sequence[ImageLike] = (),
    echo_times: Sequence[float] | None = None,
    method: str = "temporal",
    components: int | None = None,
    keep_kinds: str | Sequence[str] = (),
    keep_trend: bool | None = None,
    high_pass: float | None = None,
    low_pass: float | None = None,
    global_signal: bool = False,
    censor: float | None = None,
    censor_dvars: float | None = None,
    censor_volumes: PathLike | Sequence[int] | None = None,
    censor_padding: int = 0,
    motion_filter: Sequence[float] | None = None,
    min_duration: float | None = None,
    head_radius: float | None = None,
    confound_columns: str | Sequence[str] | None = None,
    thermal: bool = False,
    thermal_strength: float = DEFAULT_THERMAL_STRENGTH,
    atlas: ImageLike | None = None,
    atlas_labels: TableLike | None = None,
    report: bool = False,
    melodic: PathLike | None = None,
    discard_edits: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> Result:
    """Denoise one run. Call it after realignment and before smoothing.

    Parameters
    ----------
    image : path, nibabel image or list of them
        The 4D run, a list of its 3D volumes in acquisition order, or a CIFTI or GIFTI time series.
    out : path, optional
        Path of the denoised image. The components are written to the same directory. By default, no file is written.

    Returns
    -------
    Result
        The denoised image, with the components and their classification.

    Examples
    --------
    >>> import fmri_tcca
    >>> run = fmri_tcca.simulate(shape=(20, 24, 18), volumes=80)
    >>> result = fmri_tcca.denoise(run.bold, events=run.events, motion=run.motion)
    >>> result.cleaned.shape
    (20, 24, 18, 80)
    """
    inputs, settings, options = build_records(locals())
    run_inputs = validate_inputs(inputs, settings)
    result = denoising.denoise(run_inputs, to_optional_path(out), settings, options, retain_images=True)
    emit_run_warnings(result, result.summary.warnings)
    return result


@document_parameters(Inputs, Settings, ExecutionOptions)
def decompose(
    image: ImageLike,
    stem: PathLike | None = None,
    *,
    method: str = "temporal",
    components: int | None = None,
    lag: int | Sequence[int] = 1,
    alpha: float | Sequence[float] | None = None,
    high_pass: float | None = None,
    mask: MaskLike | None = None,
    tr: float | None = None,
    dummy_scans: int | None = None,
    run_starts: Sequence[int] | None = None,
    assume_bold: bool = False,
    confounds: TableLike | None = None,
    motion: TableLike | None = None,
    motion_format: str | None = None,
    events: TableLike | None = None,
    physio: PathLike | Sequence[PathLike] | None = None,
    surface: PathLike | Sequence[PathLike] | None = None,
    report: bool = False,
    melodic: PathLike | None = None,
    discard_edits: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> Result:
    """Decompose a run into unrotated components, without denoising it.

    Parameters
    ----------
    image : path or nibabel image
        The 4D run.
    stem : path, optional
        Path prefix of the output files. By default, no file is written.
    method : {"temporal", "spatial", "pca", "pls", "continuum", "ica"}
        Decomposition method.
    components : int, optional
        Number of components. Default: volume count / 8, at most 24.

    Returns
    -------
    Result
        The components and their classification.

    Examples
    --------
    >>> import fmri_tcca
    >>> run = fmri_tcca.simulate(shape=(20, 24, 18), volumes=80)
    >>> fmri_tcca.decompose(run.bold, method="pca", components=5).mixing.shape
    (80, 5)
    """
    # A decomposition removes no confounds, so the columns of a `confounds` array are not selected.
    inputs, settings, options = build_records(locals() | {"confound_columns": ()})
    run_inputs = validate_inputs(inputs, settings)
    result = denoising.decompose(run_inputs, to_optional_path(stem), settings, options, retain_images=True)
    emit_run_warnings(result, result.summary.warnings)
    return result


@document_parameters(Edits, Inputs, ExecutionOptions)
def apply(
    image: ImageLike,
    stem: PathLike | Result,
    out: PathLike | None = None,
    *,
    edits: PathLike | Mapping[str, Any] | None = None,
    discard_edits: bool = False,
    labels: PathLike | None = None,
    noise: str | Iterable[int] | None = None,
    keep: str | Iterable[int] | None = None,
    keep_kinds: str | Sequence[str] = (),
    other_space: bool = False,
    mask: MaskLike | None = None,
    atlas: ImageLike | None = None,
    atlas_labels: TableLike | None = None,
    report: bool = False,
    melodic: PathLike | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> Result:
    """Denoise a run with stored components and manual labels, without refitting the decomposition.

    Parameters
    ----------
    image : path or nibabel image
        The original run, to which the components were fitted.
    stem : path or Result
        Path prefix of the stored components, or the result of `denoise`, `decompose` or `apply`.
    out : path, optional
        Path of the denoised image. By default, no file is written.
    mask : path or nibabel image, optional
        Mask of the voxels to denoise, on the grid of `image`. Requires `other_space`.

    Returns
    -------
    Result
        The denoised image, with the components and their edited classification.

    Examples
    --------
    >>> import fmri_tcca
    >>> run = fmri_tcca.simulate(shape=(20, 24, 18), volumes=80)
    >>> edited = fmri_tcca.apply(run.bold, fmri_tcca.denoise(run.bold), noise=[1], keep=[2])
    >>> edited.metrics["label"][:2]
    ['noise', 'signal']
    """
    label_edits = build_record(Edits, locals())
    options = build_record(ExecutionOptions, locals())
    decomposition_source = extract_decomposition(stem) if isinstance(stem, Result) else to_path(stem)
    inputs = build_record(Inputs, locals())
    result = apply_decomposition(
        inputs, decomposition_source, to_optional_path(out), label_edits, options, retain_images=True
    )
    emit_run_warnings(result, result.summary.warnings)
    return result


@document_parameters(Inputs, ExecutionOptions)
def combine(
    echoes: Sequence[ImageLike],
    out: PathLike | None = None,
    *,
    echo_times: Sequence[float] | None = None,
    overwrite: bool = False,
    threads: int | None = None,
) -> Combined:
    """Compute the T2*-weighted combination of the realigned echoes of a run.

    An echo has zero weight in voxels where its signal has dropped out.

    Parameters
    ----------
    echoes : sequence of paths or nibabel images
        One 4D image per echo; at least two.
    out : path, optional
        Path of the combined image. The T2* map is written to the same directory. By default, no file is written.

    Returns
    -------
    Combined
        The combined image `bold`, the map `t2_star` in seconds, and the list of output paths `files`.

    Examples
    --------
    >>> import fmri_tcca
    >>> times = [0.015, 0.035, 0.055]
    >>> run = fmri_tcca.simulate(shape=(20, 24, 18), volumes=80, echo_times=times)
    >>> bold = fmri_tcca.combine(run.echoes, echo_times=times).bold
    >>> fmri_tcca.denoise(bold, echoes=run.echoes, echo_times=times).sidecar["EchoTimes"]
    [0.015, 0.035, 0.055]
    """
    # `Inputs` only validates the echoes and their times here, so its image is a placeholder.
    inputs = Inputs("", echoes=echoes, echo_times=to_tuple(echo_times))
    options = build_record(ExecutionOptions, locals())
    return combining.combine(inputs.echoes, inputs.echo_times, to_optional_path(out), options, retain_images=True)


@document_parameters(RegressionSettings, Inputs, Settings, ExecutionOptions)
def regress(
    image: ImageLike,
    target: TableLike,
    stem: PathLike | None = None,
    *,
    column: str | None = None,
    method: str = "pls",
    components: int | None = None,
    alpha: str | float | Sequence[float] | None = None,
    mask: MaskLike | None = None,
    tr: float | None = None,
    dummy_scans: int | None = None,
    run_starts: Sequence[int] | None = None,
    assume_bold: bool = False,
    motion_format: str | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> Regression:
    """Fit a spatial map that predicts a target time series, and cross-validate it on held-out blocks of volumes.

    Parameters
    ----------
    image : path or nibabel image
        The 4D run.
    target : path, DataFrame or array
        An events table, a table of time series, or an array of shape (volume_count,).
    stem : path, optional
        Path prefix of the output files. By default, no file is written.
    column : str, optional
        Trial type or column to predict. Default: all events, or the only column.

    Returns
    -------
    Regression
        The image `map`, the arrays `target` and `prediction`, and the dictionaries `sidecar` and `files`.

    Examples
    --------
    >>> import fmri_tcca
    >>> run = fmri_tcca.simulate(shape=(20, 24, 18), volumes=120)
    >>> fmri_tcca.regress(run.bold, run.network_courses[:, 0]).sidecar["HeldOutCorrelation"] > 0.5
    True
    """
    regression_settings = build_record(RegressionSettings, locals())
    # `Settings` also has `method`, `components` and `alpha`, with other meanings, so they are reset to None for it.
    inputs, settings, options = build_records(locals() | dict.fromkeys(get_declared_options(RegressionSettings)))
    return analyses.regress(inputs, target, column, to_optional_path(stem), regression_settings, settings, options)


@document_parameters(Inputs, Settings, ExecutionOptions)
def audit(
    image: ImageLike,
    out: PathLike | None = None,
    *,
    seed: int = 0,
    artefact_variance: float = DEFAULT_ARTEFACT_VARIANCE,
    mask: MaskLike | None = None,
    tr: float | None = None,
    dummy_scans: int | None = None,
    run_starts: Sequence[int] | None = None,
    assume_bold: bool = False,
    confounds: TableLike | None = None,
    motion: TableLike | None = None,
    motion_format: str | None = None,
    events: TableLike | None = None,
    physio: PathLike | Sequence[PathLike] | None = None,
    surface: PathLike | Sequence[PathLike] | None = None,
    echoes: Sequence[ImageLike] = (),
    echo_times: Sequence[float] | None = None,
    method: str = "temporal",
    components: int | None = None,
    keep_kinds: str | Sequence[str] = (),
    keep_trend: bool | None = None,
    high_pass: float | None = None,
    low_pass: float | None = None,
    global_signal: bool = False,
    censor: float | None = None,
    censor_dvars: float | None = None,
    censor_volumes: PathLike | Sequence[int] | None = None,
    censor_padding: int = 0,
    motion_filter: Sequence[float] | None = None,
    min_duration: float | None = None,
    head_radius: float | None = None,
    confound_columns: str | Sequence[str] | None = None,
    thermal: bool = False,
    thermal_strength: float = DEFAULT_THERMAL_STRENGTH,
    overwrite: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> dict[str, Any]:
    """Inject known signals and artefacts into a run, and measure the effect of `denoise` with these options.

    Parameters
    ----------
    image : path or nibabel image
        The 4D run.
    out : path, optional
        Path of a JSON file for the metrics. By default, no file is written.
    seed : int
        Random seed for the injected signals and artefacts.
    artefact_variance : float
        Variance of each injected artefact, relative to the run's. The default is typical of real cardiac noise.

    Returns
    -------
    dict
        The metrics: `survival` (retained fraction of each signal), `removed` (removed fraction of each artefact),
        `artefact_variance`, `spread` (of focal activation into adjacent voxels), `sensitivity_gain`, the false-positive
        rates and `concerns` (one message per failed check).

    Examples
    --------
    >>> import fmri_tcca
    >>> run = fmri_tcca.simulate(shape=(20, 24, 18), volumes=120)
    >>> fmri_tcca.audit(run.bold)["survival"]["focal"] > 0.9
    True
    """
    inputs, settings, options = build_records(locals())
    seed = to_number("seed", seed, int)
    artefact_variance = to_number("artefact_variance", artefact_variance, float)
    audited_run = analyses.audit(inputs, to_optional_path(out), seed, artefact_variance, settings, options)
    return audited_run.to_json()


@document_parameters(SimulationSettings)
def simulate(
    *,
    seed: int = SimulationSettings.seed,
    shape: tuple[int, int, int] = SimulationSettings.shape,
    volumes: int = SimulationSettings.volumes,
    tr: float = SimulationSettings.tr,
    thermal_noise: float = SimulationSettings.thermal_noise,
    movement: float = SimulationSettings.movement,
    task: bool = SimulationSettings.task,
    scalp: bool = SimulationSettings.scalp,
    artefacts: Sequence[str] = SimulationSettings.artefacts,
    echo_times: Sequence[float] = SimulationSettings.echo_times,
) -> Simulation:
    """Simulate a run with known ground truth.

    The run contains functional networks, drift, head motion, and cardiac, respiratory and thermal noise.

    Parameters
    ----------
    seed : int
        Random seed for the anatomy and the noise.

    Returns
    -------
    Simulation
        The images `bold`, `truth` and `mask`, and the attributes `echoes`, `network_maps`, `network_courses`,
        `motion` and `events`.

    Examples
    --------
    >>> import fmri_tcca
    >>> fmri_tcca.simulate(shape=(12, 14, 10), volumes=40, artefacts=["ghost"]).motion.shape
    (40, 6)
    """
    return simulate_run(build_record(SimulationSettings, locals()))


def build_records(arguments: Mapping[str, Any]) -> tuple[Inputs, Settings, ExecutionOptions]:
    """Build and validate the parameter records of one run from the `arguments` of a public function."""
    arguments = select_array_confounds(arguments)
    inputs = build_record(Inputs, arguments)
    settings = build_record(Settings, arguments)
    options = build_record(ExecutionOptions, arguments)
    return inputs, settings, options


def to_optional_path(path: PathLike | None) -> Path | None:
    """Convert `path` to a `Path`, unless it is None."""
    return None if path is None else to_path(path)
