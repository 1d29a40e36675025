"""The methods text of a run and of a study."""

import re
from copy import replace

import numpy as np
import pandas as pd
import pytest
from helpers import get_data
from physiological_data import draw_traces, write_traces

import fmri_tcca
from fmri_tcca.report import references
from fmri_tcca.report.group_report import GroupEntry
from fmri_tcca.report.methods_text import VOXEL, write_methods
from fmri_tcca.report.study_methods import write_study_methods

# For each option: the phrase that states it, and its values. Some of those leave the image unchanged.
OPTIONS = {
    "dummy_scans": ("on-steady-state volumes", [2, 0]),
    "method": ("spatial canonical", ["spatial"]),
    "keep_kinds": ("deliberately retained|was disabled", ["spike", "local", "ghost"]),
    "keep_trend": ("trends were regressed out", [False]),
    "high_pass": ("high-pass filtered", [100, 5000]),
    "low_pass": ("low-pass filtered", [0.18, 0.4]),
    "global_signal": ("global signal", [True]),
    "censor": ("framewise displacement", [0.8, 50]),
    "censor_dvars": ("DVARS", [1.6, 10]),
    "censor_volumes": ("supplied list", [[10], []]),
    "confound_columns": ("Confound regressors", ["csf"]),
    "thermal_strength": ("Thermal noise", [0.5]),
    "events": ("Task regressors", [[(20, 16), (70, 16)]]),
    "physio": ("RETROICOR", [None]),
}
CENSORING_OPTIONS = ("censor", "censor_dvars", "censor_volumes")


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=4, shape=(16, 18, 14), volumes=64, movement=3, artefacts=["spikes", "hum"])


def format_text(result):
    return " ".join(write_methods([result.summary], VOXEL).paragraphs)


@pytest.mark.parametrize("seed", range(6))
def test_option_stated_if_and_only_if_it_changes_image(simulation, tmp_path, seed):
    rng = np.random.default_rng(seed)
    confounds = pd.DataFrame({"csf": rng.standard_normal(64)})
    names = np.roll(list(OPTIONS), 5 * seed)[rng.permutation(7)[:5]]
    options = {str(name): OPTIONS[name][1][rng.integers(len(OPTIONS[name][1]))] for name in names}
    if "physio" in options:
        options["physio"] = write_traces(tmp_path / "physio.tsv.gz", draw_traces(128))

    def denoise_with(options):
        defaults = {"keep_trend": True, "dummy_scans": 0, "thermal": "thermal_strength" in options}
        return fmri_tcca.denoise(simulation.bold, motion=simulation.motion, confounds=confounds, **defaults | options)

    result = denoise_with(options)
    text = format_text(result)
    for name, (pattern, _) in OPTIONS.items():
        has_effect = False
        if name in options:
            # Censoring criteria can select the same volumes, so each is judged without the others.
            related_names = CENSORING_OPTIONS if name in CENSORING_OPTIONS else [name]
            baseline_options = {key: value for key, value in options.items() if key not in related_names}
            changed = denoise_with(baseline_options | {name: options[name]}) if len(related_names) > 1 else result
            has_effect = abs(get_data(changed.cleaned) - get_data(denoise_with(baseline_options).cleaned)).max() > 1e-3
        assert bool(re.search(pattern, text)) == has_effect, (name, options, text)


def test_counts_follow_retained_classes_and_edits(simulation):
    result = fmri_tcca.denoise(simulation.bold, keep_kinds="spike", censor_volumes=[30], censor_padding=1)
    spike_count = result.metrics["reason"].count("spike")
    edited = fmri_tcca.apply(simulation.bold, result, noise=[result.metrics["reason"].index("bold-like") + 1])
    text = format_text(edited)
    assert f"deliberately retained: spike ({spike_count})." in text
    assert f"labelled {edited.metrics['label'].count('noise')} of {len(edited.metrics['label'])} components" in text
    assert "The classification of 1 component was changed manually." in text
    assert "extended by 1 volume on each side" in text
    assert "censored volumes (n = 3; 4.7% of the run)" in text
    assert f"removed {edited.sidecar['VarianceRemoved']:.0%} of the variance" in text
    assert f"fmri-tcca {fmri_tcca.__version__}" in text


def test_decomposition_states_no_removal(simulation):
    text = format_text(fmri_tcca.decompose(simulation.bold, method="ica", high_pass=100))
    assert "decomposed" in text
    assert "FastICA; Hyvärinen, 1999" in text
    assert not re.search("subtracted|regressed|degrees of freedom", text)


def test_references_are_those_cited(small_result):
    summary = replace(small_result.summary, echo_times=[0.01, 0.03])
    methods = write_methods([summary], VOXEL)
    assert methods.references == [references.FRIMAN_2002, references.KUNDU_2012]
    assert all(str(reference) in " ".join(methods.paragraphs) for reference in methods.references)
    assert re.findall(r"@article\{(\w+),", methods.bibtex) == ["friman2002", "kundu2012"]
    assert methods.bibtex.count("{") == methods.bibtex.count("}")


def make_entry(summary, status="done", notes=()):
    return GroupEntry("a", status, 0, list(notes), [], {}, {}, [summary] if summary else [])


def test_study_counts_only_denoised_and_audited_runs(small_result):
    summary = small_result.summary
    audit = {"survival": {"focal": 0.9}, "removed": {}, "sensitivity_gain": 1.2}
    short_settings = replace(summary.settings, min_duration=100)
    entries = [
        make_entry(replace(summary, variance_removed=0.1, audit=audit, censored_volumes=[1, 2])),
        make_entry(replace(summary, variance_removed=0.2, audit={"absent": "Too short."}), "pending"),
        make_entry(replace(summary, variance_removed=0.6, settings=short_settings)),
        make_entry(replace(summary, variance_removed=0.99, audit=audit), "failed"),
        make_entry(None, "failed", ["It retains 5 s, and --min-duration is 100 s."]),
        make_entry(None, "pending"),
    ]
    text = " ".join(write_study_methods(entries).paragraphs)
    for phrase in (
        "completed for 3 runs. 1 further run retained less than 100 s of usable data. 1 further run could not be "
        "processed. 1 further run had not yet been processed. [Changes to the labels or settings of 1 run are pending",
        "removed 20% [10%–60%] of the variance",
        "censored volumes (n = 0 [0–2]; 0.0% [0.0%–2.8%] of the run)",
        "In 1 run, simulated signals",
        "retained 90% of its amplitude.",
    ):
        assert phrase in text

    single_text = " ".join(write_study_methods(entries[:1]).paragraphs)
    assert single_text.startswith("Denoising was completed for 1 run. The BOLD")
    assert "median" not in single_text
    assert write_study_methods(entries[3:]) is None
