"""The methods text of a run or a study, generated from the stored settings and results.

Each `describe_` function yields the statements about one step in one run. `statements` merges those of a study.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from string.templatelib import Template
from typing import NamedTuple

import numpy as np

from fmri_tcca.errors import format_count
from fmri_tcca.io.results.sidecar import Summary
from fmri_tcca.method import drift
from fmri_tcca.method.classification import labelling
from fmri_tcca.report import references
from fmri_tcca.report.glossary import REASON_TITLES
from fmri_tcca.report.references import FRIMAN_2002, Reference
from fmri_tcca.report.statements import Counts, Measure, Statement, join_phrases, merge_statements

type Step = Callable[[Summary], Iterator[Statement]]

VOXEL, SURFACE_ELEMENT = "voxel", "location"  # A surface file may have vertices, subcortical voxels or parcels.
DECOMPOSITIONS = {  # by `Settings.method`
    "temporal": t"temporal canonical correlation analysis (CCA; {FRIMAN_2002})",
    "spatial": t"spatial canonical correlation analysis (CCA; {FRIMAN_2002})",
    "pca": t"principal component analysis",
    "pls": t"partial least squares between the series and their delayed values",
    "continuum": t"a continuum between principal component analysis and temporal canonical correlation analysis",
    "ica": t"spatial independent component analysis (FastICA; {references.HYVARINEN_1999})",
}
MASKS = {  # by `Summary.mask_from`
    "given": "a supplied mask",
    "automatic": "a head mask estimated from the data",
    None: "a mask",
}


class MethodsText(NamedTuple):
    """The paragraphs of a methods section, and its references in alphabetical order."""

    paragraphs: list[str]
    references: list[Reference]

    @property
    def bibtex(self) -> str:
        """The references in BibTeX format."""
        return "\n\n".join(reference.format_bibtex() for reference in self.references)


def write_methods(summaries: Sequence[Summary], element: str, introduction: str = "") -> MethodsText:
    """Return the methods text for the results in `summaries`, as they were written, with any applied edits.

    `element` is `VOXEL` or `SURFACE_ELEMENT`, and `introduction` precedes the first paragraph.
    """
    steps_by_paragraph: list[list[Step]] = [
        [partial(describe_input, element=element), describe_excluded_volumes, describe_censoring],
        [describe_decomposition, describe_echoes, describe_classification],
        [partial(describe_subtraction, element=element), describe_recordings, describe_nuisance_model],
        [partial(describe_totals, element=element), describe_audit, describe_connectome],
    ]
    paragraphs = [
        merge_statements(
            ([statement for summary in summaries for statement in step(summary)] for step in steps), len(summaries)
        )
        for steps in steps_by_paragraph
    ]
    first_text, *other_texts = (paragraph.text for paragraph in paragraphs)
    texts = [f"{introduction} {first_text}".strip(), *filter(None, other_texts)]
    return MethodsText(texts, sorted({reference for paragraph in paragraphs for reference in paragraph.references}))


def describe_input(summary: Summary, element: str) -> Iterator[Statement]:
    """Yield the software, the acquisition and the mask."""
    operation = "denoised" if summary.cleaned else "decomposed"
    volume_count, tr = Measure(summary.volumes, "volume"), Measure(summary.repetition_time)
    mask = MASKS[summary.mask_from]
    if element == SURFACE_ELEMENT and summary.mask_from == "automatic":
        mask = "a mask estimated from the data"  # A surface has no head to outline.
    yield Statement(
        t"the BOLD time series ({volume_count}; TR {tr} s) were {operation} with fmri-tcca "
        t"{summary.generated_by[0]['Version']}, within {mask} "
        t"({Measure(summary.voxels_fitted, element, ',.0f')})."
    )


def describe_excluded_volumes(summary: Summary) -> Iterator[Statement]:
    """Yield the concatenated runs, and the volumes that were passed through unchanged."""
    if len(summary.run_starts) > 1:
        yield Statement(t"concatenated runs (n = {Measure(len(summary.run_starts))}) were processed separately.")
    for description, volume_indices in (
        ("non-steady-state volumes at the start", summary.dummy_volumes),
        ("blank or grossly corrupted volumes", summary.outlier_volumes),
    ):
        yield Statement(
            t"{description} (n = {Measure(len(volume_indices))}) were excluded from estimation and left unchanged.",
            has_effect=bool(volume_indices),
        )


def describe_censoring(summary: Summary) -> Iterator[Statement]:
    """Yield each censoring criterion that selected a volume, and the number of censored volumes."""
    settings = summary.settings
    censored = summary.censored_volumes

    def is_exceeded(regressor_name: str, threshold: float) -> bool:
        """Return whether the stored regressor exceeds `threshold` at a censored volume."""
        values = np.array(summary.regressors.get(regressor_name, np.zeros((summary.volumes, 1))), float)
        return bool((values[censored] > threshold).any())

    if settings.censor:
        filter_citation = t" ({references.FAIR_2020})" if settings.motion_filter else t""
        yield Statement(
            t"volumes with a framewise displacement (FD; {references.POWER_2012}) above {settings.censor:g} mm were "
            t"censored; FD was {summary.describe_displacement()}" + filter_citation + t".",
            is_exceeded("displacement", settings.censor),
        )
    if settings.censor_dvars:
        yield Statement(
            t"volumes with a standardised DVARS ({references.AFYOUNI_2018}) above {settings.censor_dvars:g} were "
            t"censored.",
            is_exceeded("dvars", settings.censor_dvars),
        )
    if "listed" in summary.regressors:
        yield Statement(t"volumes from a supplied list were censored.", is_exceeded("listed", 0))
    if settings.censor_padding:
        padding = format_count(settings.censor_padding, "volume")
        yield Statement(t"censoring was extended by {padding} on each side.", bool(censored))
    treatment = " and replaced by linear interpolation" if summary.cleaned else ""
    yield Statement(
        t"the censored volumes (n = {Measure(len(censored))}; {Measure(len(censored) / summary.volumes, '', '.1%')} of "
        t"the run) were excluded from estimation{treatment}.",
        bool(censored),
    )


def describe_decomposition(summary: Summary) -> Iterator[Statement]:
    """Yield the dimensionality reduction and the unmixing."""
    settings = summary.settings
    preparation = "detrended"
    if settings.high_pass_s and not summary.unmixed:
        preparation += f", high-pass filtered ({settings.high_pass_s:g} s)"
    component_count = Measure(summary.components - len(summary.spike_volumes), "principal component")
    reduction = (
        t"to estimate components, the series were {preparation} and scaled by their noise level, and reduced to "
        t"{component_count}."
    )
    method = DECOMPOSITIONS[settings.method]
    if not summary.unmixed:
        if settings.alpha:
            method += t" (α = {', '.join(f'{alpha:g}' for alpha in settings.alpha)})"
        if list(settings.lag) != [1]:
            method += t" at lags of {join_phrases([str(lag) for lag in settings.lag])} volumes"
        yield Statement(reduction + t" The final components were obtained by " + method + t".")
        return
    yield Statement(
        reduction + t" These were separated into artefacts and signal by their spatial and temporal features, and the "
        t"artefacts were unmixed by " + method + t"."
    )
    if summary.fitted_to:
        yield Statement(t"the component time courses were estimated from the same acquisition in another space.")


def describe_echoes(summary: Summary) -> Iterator[Statement]:
    """Yield the use of echo-time dependence."""
    if summary.echo_times:
        echo_times_ms = ", ".join(f"{1000 * time_s:g}" for time_s in summary.echo_times)
        yield Statement(
            t"the individual echoes (TE {echo_times_ms} ms) were used to identify fluctuations that are independent "
            t"of echo time, and so are not BOLD signal ({references.KUNDU_2012})."
        )


def describe_classification(summary: Summary) -> Iterator[Statement]:
    """Yield the spikes, any manual changes and retained classes, and the final number of noise components."""
    yield Statement(
        t"transient artefacts (spikes) were detected in {Measure(len(summary.spike_volumes), 'volume')}, and "
        t"each was treated as a further component.",
        bool(summary.spike_volumes),
    )
    yield Statement(
        t"components were classified automatically, by thresholds on features of their maps and time courses."
    )
    retained_reasons = Counter(
        reason
        for reason, weight in zip(summary.automatic_reasons, summary.automatic_weights)
        if reason in labelling.NOISE_REASONS and not weight
    )
    yield Statement(
        t"some artefacts were deliberately retained: {count_classes(retained_reasons)}.", bool(retained_reasons)
    )
    if summary.edited:
        yield Statement(t"the classification of {Measure(summary.edited, 'component')} was changed manually.")
    noise_count = Measure(len(summary.noise_components))
    total = t"the final classification labelled {noise_count} of {Measure(summary.components, 'component')} as noise"
    yield Statement(total + t"{count_classes(summary.artefacts, prefix=': ')}.")


def count_classes(counts_by_reason: Mapping[str, int], prefix: str = "") -> Counts:
    """Return `counts_by_reason` under the displayed names of the artefact classes."""
    return Counts({REASON_TITLES.get(reason, reason): count for reason, count in counts_by_reason.items()}, prefix)


def describe_subtraction(summary: Summary, element: str) -> Iterator[Statement]:
    """Yield the removal of the noise components and of the noise within slices."""
    if not summary.cleaned:
        return
    settings = summary.settings
    has_components = len(summary.noise_components) > summary.artefacts.get(labelling.SPIKE, 0)
    yield Statement(
        t"the amplitude of each noise component was estimated in every {element} by generalised least squares, with "
        t"the retained components as covariates. The estimates were shrunk towards zero where they did not exceed "
        t"chance, and subtracted; a component near a classification threshold was subtracted in part.",
        has_components,
    )
    if "task" in summary.regressors:
        yield Statement(t"task regressors were used as covariates, to protect task-related signal from removal.")
    if summary.keep_local or labelling.is_local_noise_kept(settings.keep_kinds):
        yield Statement(t"the removal of slice-specific noise was disabled.", has_effect=element == VOXEL)
    elif local_noise := summary.local_noise:
        yield Statement(
            t"slice-specific noise, such as vessel pulsation, was estimated by {settings.method} CCA of the "
            t"difference between each slice and its neighbours, and subtracted "
            t"({Measure(local_noise['Components'], 'component')} in {Measure(local_noise['Slices'], 'slice')})."
        )


def describe_recordings(summary: Summary) -> Iterator[Statement]:
    """Yield the use of physiological recordings."""
    if noise := summary.physiological_noise:
        times = "the acquisition time of each slice" if noise["SliceTiming"] else "two times within each TR"
        yield Statement(
            t"noise locked to the recorded {join_phrases(noise['Recordings'])} phase was removed by RETROICOR "
            t"({references.GLOVER_2000}), with two harmonics evaluated at {times}, and with amplitudes shrunk towards "
            t"zero where they did not exceed chance."
        )


def describe_nuisance_model(summary: Summary) -> Iterator[Statement]:
    """Yield the regressors that were removed in full, the temporal filters and thermal denoising."""
    if not summary.cleaned:
        return
    settings = summary.settings
    yield Statement(
        t"persistent baseline shifts (n = {Measure(len(summary.step_volumes))}) were regressed out.",
        bool(summary.step_volumes),
    )
    if not settings.keep_trend:
        exception = ", except for the part that the task explains" if "task" in summary.regressors else ""
        yield Statement(t"linear and quadratic trends were regressed out{exception}.")
    yield from describe_confounds(summary)
    if settings.global_signal:
        yield Statement(t"the global signal (the mean over the brain, after the steps above) was regressed out.")

    lengths = [run_slice.stop - run_slice.start for run_slice in summary.volume_selection.runs]
    band_edges = [
        drift.compute_band_edges(length, summary.repetition_time, settings.high_pass_s, settings.low_pass)
        for length in lengths
    ]
    if period_s := settings.high_pass_s:
        yield Statement(
            t"the series were high-pass filtered at {1 / period_s:.2g} Hz ({period_s:.4g} s) with a discrete cosine "
            t"basis.",
            has_effect=any(start > 1 for start, _ in band_edges),
        )
    if settings.low_pass:
        yield Statement(
            t"the series were low-pass filtered at {settings.low_pass:g} Hz with a discrete cosine basis.",
            has_effect=any(stop < length for (_, stop), length in zip(band_edges, lengths)),
        )
    if settings.thermal and settings.thermal_strength:
        yield Statement(
            t"thermal noise was estimated by CCA in patches of 5 × 5 × 5 voxels, and "
            t"{settings.thermal_strength:.0%} of its amplitude was subtracted."
        )


def describe_confounds(summary: Summary) -> Iterator[Statement]:
    """Yield the confound regressors, with the origin of those that come from recordings."""
    if "confounds" not in summary.regressors:
        return
    patterns = summary.settings.confound_columns
    regressor_count = Measure(len(summary.regressors["confounds"][0]))
    names = "" if list(patterns) == ["*"] else f": {', '.join(patterns)}"
    yield Statement(t"confound regressors (n = {regressor_count}{names}) were regressed out.")
    origins: dict[str, Template] = {
        "heart_rate": t"heart rate had been convolved with the cardiac response function ({references.CHANG_2009}).",
        "respiration_volume": (
            t"respiration volume had been convolved with the respiration response function ({references.BIRN_2008})."
        ),
    }
    yield from (
        Statement(origin) for name, origin in origins.items() if name in patterns and name in summary.regressors
    )


def describe_totals(summary: Summary, element: str) -> Iterator[Statement]:
    """Yield the variance and the degrees of freedom that all steps removed."""
    if summary.variance_removed is None:
        return
    removed_count = Measure(summary.degrees_of_freedom_removed or 0, "", ".1f")
    remaining_count = Measure(summary.degrees_of_freedom_left or 0, "", ".0f")
    remainder = t"" if summary.degrees_of_freedom_left is None else t", leaving {remaining_count}"
    yield Statement(
        t"in the average {element}, these steps together removed {Measure(summary.variance_removed, '', '.0%')} of the "
        t"variance and {removed_count} temporal degrees of freedom" + remainder + t"."
    )


def describe_audit(summary: Summary) -> Iterator[Statement]:
    """Yield the result of the audit."""
    audit = summary.audit
    if not audit or "absent" in audit:
        return
    retention = Measure(min(audit["survival"].values()), "", ".0%")
    removal = t""
    if audit["removed"]:
        removal = t", and {Measure(fmean(audit['removed'].values()), '', '.0%')} of the artefact amplitude was removed"
    yield Statement(
        t"simulated signals and artefacts were added to a copy of the data, which was denoised again with automatic "
        t"classification. The least preserved signal retained {retention} of its amplitude" + removal + t". "
        t"Sensitivity to weak activation equalled that of a scan {Measure(audit['sensitivity_gain'], '', '.2f')} times "
        t"as long without denoising."
    )


def describe_connectome(summary: Summary) -> Iterator[Statement]:
    """Yield the computation of connectivity."""
    if summary.parcels:
        yield Statement(
            t"mean time series were extracted from the {Measure(len(summary.parcels['Names']), 'parcel')} of the "
            t"atlas {summary.parcels['Atlas']}, omitting any parcel with less than 50% coverage. Functional "
            t"connectivity was their Pearson correlation over the retained volumes, and the standard error of "
            t"Fisher's z was corrected for autocorrelation ({references.BARTLETT_1946})."
        )
