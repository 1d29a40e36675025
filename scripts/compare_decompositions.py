"""Print how well, and how fast, each decomposition recovers injected sources, as Markdown."""

import time
import warnings

import nibabel as nib
import numpy as np
from scipy import ndimage, optimize, signal
from sklearn.decomposition import FastICA

import fmri_tcca
from fmri_tcca.parameters import DECOMPOSE_METHODS

SHAPE = (40, 40, 25)
VOLUME_COUNT = 300
COMPONENT_COUNT = 24
SEEDS = range(5)
AUTOCORRELATIONS = (0.9, 0.75, 0.55, 0.3, 0, -0.4)


def simulate_sources(seed):
    """Return a run of six AR(1) sources with sparse, overlapping maps in white noise, and their time courses."""
    rng = np.random.default_rng(seed)
    sources = np.column_stack(
        [signal.lfilter([1], [1, -rho], rng.standard_normal(VOLUME_COUNT)) for rho in AUTOCORRELATIONS]
    )
    maps = (
        np.maximum(ndimage.gaussian_filter(rng.standard_normal((*SHAPE, len(AUTOCORRELATIONS))), (2, 2, 2, 0)), 0) ** 2
    )
    mixture = 0.2 * (maps / maps.std((0, 1, 2))) @ (sources / sources.std(0)).T
    data = 100 + mixture + rng.standard_normal((*SHAPE, VOLUME_COUNT))
    return np.asfortranarray(data, np.float32), sources


def measure_recovery(time_courses, sources):
    """Return the mean correlation between `sources` and `time_courses`, under the optimal one-to-one assignment."""
    correlations = abs(np.corrcoef(sources.T, time_courses.T)[: len(AUTOCORRELATIONS), len(AUTOCORRELATIONS) :])
    return correlations[optimize.linear_sum_assignment(-correlations)].mean()


def measure_call(function, *arguments, **keywords):
    """Return the result of the call, and its duration in seconds."""
    start = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start


def main():
    warnings.simplefilter("ignore")
    results = {}
    for seed in SEEDS:
        data, sources = simulate_sources(seed)
        image = nib.Nifti1Image(data, np.eye(4))
        matrix = data.reshape(-1, VOLUME_COUNT, order="F")
        for component_count in (len(AUTOCORRELATIONS), COMPONENT_COUNT):
            for method in DECOMPOSE_METHODS:
                result, seconds = measure_call(
                    fmri_tcca.decompose, image, method=method, components=component_count, tr=0.5
                )
                results.setdefault(f"`decompose --method {method}`", []).append(
                    (measure_recovery(result.mixing, sources), seconds)
                )
            centred = matrix - matrix.mean(1, keepdims=True)
            model, seconds = measure_call(fmri_tcca.TemporalCCA(component_count).fit, centred.T)
            results.setdefault("`TemporalCCA` alone", []).append(
                (measure_recovery(model.transform(centred.T), sources), seconds)
            )
            model, seconds = measure_call(FastICA(component_count, whiten_solver="eigh", random_state=0).fit, centred)
            results.setdefault("`FastICA` alone", []).append((measure_recovery(model.mixing_, sources), seconds))
    print(f"| | Recovery, K = {len(AUTOCORRELATIONS)} | Seconds | Recovery, K = {COMPONENT_COUNT} | Seconds |")
    print("|---" * 5 + "|")
    medians = {name: np.median(np.reshape(rows, (-1, 4)), axis=0) for name, rows in results.items()}
    for name, row in medians.items():
        print(f"| {name} | " + " | ".join(f"{value:.2f}" for value in row) + " |")
    ratios = medians["`FastICA` alone"][1::2] / medians["`TemporalCCA` alone"][1::2]
    print(f"\nFastICA takes {ratios[0]:.1f}× and {ratios[1]:.1f}× as long as temporal CCA.")


if __name__ == "__main__":
    main()
