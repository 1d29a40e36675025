"""The group report on a study, and the quality metrics that it shows for each run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from fmri_tcca.io.results.sidecar import Summary
from fmri_tcca.report.rendering import render_template

type MetricGetter = Callable[[Summary], float | None]


@dataclass(frozen=True)
class GroupMetric:
    """A column of the group table, with the rule for flagging its outliers."""

    title: str
    definition: str
    get_value: MetricGetter
    style: str  # "percent", or a number of decimals
    min_spread: float | None = None  # the floor of the robust SD; 0 flags any nonzero value, and None flags nothing
    description: str = ""  # shown with a flag
    is_high_worse: bool = True

    def format_value(self, value: float) -> str:
        """Format `value` according to `style`."""
        return f"{value:.0%}" if self.style == "percent" else f"{value:.{self.style}f}"


def make_audit_getter(get_value: Callable[[Mapping[str, Any]], float | None]) -> MetricGetter:
    """Return a getter that applies `get_value` to a summary's audit, and gives None if there is no audit."""
    return lambda summary: get_value(summary.audit) if summary.audit and "absent" not in summary.audit else None


GROUP_METRICS = {  # by column name in the group table
    "variance_removed": GroupMetric(
        "Variance removed",
        "The fraction of the average voxel's variance that all steps together removed.",
        lambda summary: summary.variance_removed,
        "percent",
        min_spread=0.02,
        description="The run had much more artefact variance than most.",
    ),
    "degrees_of_freedom": GroupMetric(
        "Degrees of freedom used",
        "The temporal degrees of freedom that all steps removed from the average voxel.",
        lambda summary: summary.degrees_of_freedom_removed,
        "1",
        min_spread=0.5,
        description="Weak signals are attenuated more in this run.",
    ),
    "dvars_ratio": GroupMetric(
        "DVARS ratio, after/before",
        "DVARS after denoising, divided by DVARS before it.",
        lambda summary: summary.dvars_ratio,
        "2",
        min_spread=0.02,
        description="Denoising reduced DVARS much more than in most runs.",
        is_high_worse=False,
    ),
    "noise_components": GroupMetric(
        "Noise components",
        "The number of components that were subtracted, including spikes.",
        lambda summary: len(summary.noise_components),
        "0",
        min_spread=2,
        description="Check that none of them is signal.",
    ),
    "spikes": GroupMetric(
        "Spikes",
        "The number of volumes in which a transient artefact was detected.",
        lambda summary: len(summary.spike_volumes),
        "0",
        min_spread=1,
        description="Check for abrupt motion or a scanner fault.",
    ),
    "wrecked_volumes": GroupMetric(
        "Outlier volumes",
        "The number of blank or grossly corrupted volumes, which were left unchanged.",
        lambda summary: len(summary.outlier_volumes),
        "0",
        min_spread=0,
        description="They are unchanged, so censor them.",
    ),
    "mean_fd_mm": GroupMetric(
        "Mean displacement, mm",
        "Mean framewise displacement: the movement of the head between consecutive volumes.",
        lambda summary: summary.mean_framewise_displacement,
        "2",
        min_spread=0.02,
        description="The run has more head motion than most.",
    ),
    "degrees_of_freedom_left": GroupMetric(
        "Degrees of freedom left",
        "The number of retained volumes, minus the mean and the degrees of freedom used.",
        lambda summary: summary.degrees_of_freedom_left,
        "0",
    ),
    "brain_covered": GroupMetric(
        "Brain coverage",
        "The fraction of the brain that is inside the mask, and so was denoised.",
        lambda summary: summary.brain_covered,
        "percent",
        min_spread=0.02,
        description="Check the mask.",
        is_high_worse=False,
    ),
    "dvars_before": GroupMetric(
        "DVARS before, %",
        "The root mean square change between consecutive volumes of the input, in percent of the mean.",
        lambda summary: summary.dvars_before,
        "2",
    ),
    "dvars_after": GroupMetric(
        "DVARS after, %",
        "The root mean square change between consecutive volumes of the output, in percent of the mean.",
        lambda summary: summary.dvars_after,
        "2",
        min_spread=0.1,
        description="The run is still noisier than most.",
    ),
    "dvars_fd_before": GroupMetric(
        "DVARS with displacement before, r",
        "The correlation of DVARS with framewise displacement in the input.",
        lambda summary: summary.dvars_fd_correlation_before,
        "2",
    ),
    "dvars_fd_after": GroupMetric(
        "DVARS with displacement after, r",
        "The correlation of DVARS with framewise displacement in the output.",
        lambda summary: summary.dvars_fd_correlation_after,
        "2",
        min_spread=0.1,
        description="Motion artefacts remain after denoising.",
    ),
    "signal_kept": GroupMetric(
        "Minimum signal retention",
        "The amplitude that remains of the least preserved simulated signal, with automatic labels.",
        make_audit_getter(lambda audit: min(audit["survival"].values())),
        "percent",
        is_high_worse=False,
    ),
    "artefacts_removed": GroupMetric(
        "Artefacts removed",
        "The mean amplitude that is removed of the simulated artefacts, with automatic labels.",
        make_audit_getter(lambda audit: fmean(audit["removed"].values()) if audit["removed"] else None),
        "percent",
    ),
    "gain": GroupMetric(
        "Sensitivity gain",
        "The factor by which the scan would have to be longer to match the effect of denoising on detection.",
        make_audit_getter(lambda audit: audit["sensitivity_gain"]),
        "2",
        is_high_worse=False,
    ),
    "censored_volumes": GroupMetric(
        "Censored volumes",
        "The number of volumes that were excluded and interpolated.",
        lambda summary: len(summary.censored_volumes),
        "0",
    ),
}
# The page shows these first, because they decide whether a run is usable.
LEADING_COLUMNS = (
    "mean_fd_mm",
    "censored_volumes",
    "degrees_of_freedom_left",
    "signal_kept",
    "artefacts_removed",
    "gain",
)
SHARED_PLOT_TITLES = {  # by column name; the values before and after denoising share one plot
    "dvars_before": "DVARS, % of the mean",
    "dvars_after": "DVARS, % of the mean",
    "dvars_fd_before": "Correlation of DVARS with displacement",
    "dvars_fd_after": "Correlation of DVARS with displacement",
}


@dataclass(frozen=True)
class OutputLink:
    """An output's name and a link to its report. The field names are keys in the report's embedded data."""

    name: str
    report: str | None  # a path relative to the group report


@dataclass(frozen=True)
class GroupEntry:
    """One acquisition's row in the group table. The field names are keys in the report's embedded data."""

    name: str  # the BIDS entities of the acquisition, or else the path of the result without its extension
    status: str  # the first that applies of failed, pending, warned, edited and done
    edits: int  # the number of components whose weight was set manually
    notes: list[str]  # the reasons for the status
    outputs: list[OutputLink]  # one for each space
    values: dict[str, float | None]  # by column name
    flags: dict[str, str]  # by column name: the direction of the deviation, and its significance
    summaries: Sequence[Summary]  # one for each space, starting with the space that was fitted
    stems: Sequence[Path] = ()  # of each of `summaries`

    @property
    def is_denoised(self) -> bool:
        """Whether the acquisition has a result, and its last attempt did not fail."""
        return bool(self.summaries) and self.status != "failed"


def render_group_report(entries: Sequence[GroupEntry], outlier_threshold: float, **findings: Any) -> str:
    """Return the HTML report on the study with these `entries`.

    `outlier_threshold` is in robust standard deviations. `findings` are the variables of `findings.html`.
    """
    metric_columns = []
    for column in dict.fromkeys([*LEADING_COLUMNS, *GROUP_METRICS]):
        metric = GROUP_METRICS[column]
        default_plot_title = f"{metric.title}, %" if metric.style == "percent" else metric.title
        metric_columns.append(
            {
                "title": metric.title,
                "definition": metric.definition,
                "style": metric.style,
                "highIsBad": metric.is_high_worse,
                "column": column,
                "plot": SHARED_PLOT_TITLES.get(column, default_plot_title),
            }
        )
    runs = [
        vars(entry)
        | {"outputs": list(map(vars, entry.outputs)), "summaries": None, "stems": None, "isDenoised": entry.is_denoised}
        for entry in entries
    ]
    data = {"measures": metric_columns, "runs": runs}
    return render_template("group.html", entries=entries, outlier_threshold=outlier_threshold, data=data, **findings)
