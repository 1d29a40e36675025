"""Defective multi-echo input is denoised no worse than without echoes, or is rejected with the cause."""

import numpy as np
import pytest
from helpers import get_data, make_image, measure_retention_and_error
from scipy import ndimage

import fmri_tcca

ECHO_TIMES_S = [0.014, 0.033, 0.052]


def simulate_run(echo_times_s):
    return fmri_tcca.simulate(seed=11, shape=(24, 28, 20), volumes=120, echo_times=echo_times_s)


@pytest.fixture(scope="module")
def simulation():
    return simulate_run(ECHO_TIMES_S)


@pytest.fixture(scope="module")
def baseline_result(simulation):
    """The result of denoising `simulation` without its echoes."""
    return fmri_tcca.denoise(simulation.bold)


@pytest.fixture
def echo_arrays(simulation):
    """A modifiable copy of each echo's data."""
    return [get_data(echo) for echo in simulation.echoes]


def denoise_with_echoes(simulation, echo_arrays, echo_times_s=ECHO_TIMES_S):
    echoes = [make_image(simulation.bold, array) for array in echo_arrays]
    return fmri_tcca.denoise(simulation.bold, echoes=echoes, echo_times=echo_times_s)


def score_result(simulation, result):
    """Return the fraction of neural signal that `result` retains, and its normalised squared error."""
    brain_mask = get_data(simulation.mask) > 0
    return measure_retention_and_error(simulation, get_data(result.cleaned)[brain_mask])


def assert_echoes_reduce_error(simulation, result, baseline_result):
    retention, error = score_result(simulation, result)
    _, baseline_error = score_result(simulation, baseline_result)
    assert retention == pytest.approx(1, abs=0.04)
    assert error < 0.95 * baseline_error


def assert_echoes_unused(result, baseline_result, expected_warning):
    np.testing.assert_array_equal(get_data(result.cleaned), get_data(baseline_result.cleaned))
    assert result.sidecar["EchoTimes"] == []
    assert expected_warning in " ".join(result.sidecar["Warnings"])


def clip_first_echo(simulation, echo_arrays, brain_fraction):
    """Clip `echo_arrays[0]` at the level that the mean exceeds in `brain_fraction` of the brain."""
    brain_means = echo_arrays[0].mean(3)[get_data(simulation.mask) > 0]
    clipping_level = np.quantile(brain_means, 1 - brain_fraction)
    echo_arrays[0] = np.minimum(echo_arrays[0], clipping_level)


@pytest.mark.parametrize(
    ("defect_index", "scale_factor"),
    [
        pytest.param(np.s_[..., 48], 0, id="blank"),
        pytest.param(np.s_[..., 48], np.nan, id="nan"),
        pytest.param(np.s_[..., 50], 0.5, id="half intensity"),
        pytest.param(np.s_[..., 50:56], 0, id="six blank"),
        pytest.param(np.s_[:, :, 8:12, 50], np.nan, id="nan slices"),
    ],
)
def test_defective_echo_volumes_repaired(simulation, echo_arrays, baseline_result, defect_index, scale_factor):
    echo_arrays[1][defect_index] *= scale_factor
    result = denoise_with_echoes(simulation, echo_arrays)
    assert_echoes_reduce_error(simulation, result, baseline_result)


def test_many_blank_volumes_disable_echoes(simulation, echo_arrays, baseline_result):
    echo_arrays[1][..., 40:70] = 0
    result = denoise_with_echoes(simulation, echo_arrays)
    assert_echoes_unused(result, baseline_result, "25% of the volumes")


def test_blank_echo_rejected(simulation, echo_arrays):
    echo_arrays[2][:] = np.nan
    with pytest.raises(fmri_tcca.InputError, match="blank or non-finite"):
        denoise_with_echoes(simulation, echo_arrays)


@pytest.mark.parametrize("echo_times_s", [[0.0014, 0.033, 0.052], [0.014, 0.033, 0.152], [0.014, 0.043, 0.052]])
def test_echo_time_contradicting_decay_rejected(simulation, echo_arrays, echo_times_s):
    with pytest.raises(fmri_tcca.InputError, match="contradicts the echo times"):
        denoise_with_echoes(simulation, echo_arrays, echo_times_s)


@pytest.mark.parametrize("echo_times_s", [[0.0014, 0.033], [0.009, 0.033, 0.052]])
def test_incorrect_echo_time_disables_echoes(simulation, echo_arrays, baseline_result, echo_times_s):
    """These times are consistent with the mean decay, but not with the components' dependence on echo time."""
    result = denoise_with_echoes(simulation, echo_arrays[: len(echo_times_s)], echo_times_s)
    assert_echoes_unused(result, baseline_result, "Check the echo times")


@pytest.mark.parametrize("brain_fraction", [0.25, 0.6])
def test_saturated_first_echo_excluded(simulation, echo_arrays, baseline_result, brain_fraction):
    clip_first_echo(simulation, echo_arrays, brain_fraction)
    result = denoise_with_echoes(simulation, echo_arrays)
    assert_echoes_reduce_error(simulation, result, baseline_result)


def test_signal_retained_with_resampled_saturation(simulation, echo_arrays):
    """Resampling does not preserve the exact clipping level."""

    def resample_array(array):
        shifted = ndimage.shift(array, (0.2, 0.1, 0.1, 0), order=1, mode="nearest")
        return make_image(simulation.bold, shifted)

    clip_first_echo(simulation, echo_arrays, 0.25)
    bold = resample_array(get_data(simulation.bold))
    echoes = [resample_array(array) for array in echo_arrays]

    retention, error = score_result(simulation, fmri_tcca.denoise(bold, echoes=echoes, echo_times=ECHO_TIMES_S))
    baseline_retention, baseline_error = score_result(simulation, fmri_tcca.denoise(bold))

    assert retention > baseline_retention - 0.01
    assert error <= baseline_error


def test_saturation_disables_two_echo_input(simulation, echo_arrays, baseline_result):
    clip_first_echo(simulation, echo_arrays, 0.6)
    result = denoise_with_echoes(simulation, echo_arrays[:2], ECHO_TIMES_S[:2])
    assert_echoes_unused(result, baseline_result, "saturation")


def test_echoes_with_odd_even_modulation_used():
    """Between closely spaced echoes, as in EPTI, the modulation exceeds the decay."""
    echo_times_s = (0.02 + 0.00045 * np.arange(40)).tolist()
    simulation = simulate_run(echo_times_s)
    echo_arrays = [get_data(echo) * (1 + 0.02 * (index % 2)) for index, echo in enumerate(simulation.echoes)]

    result = denoise_with_echoes(simulation, echo_arrays, echo_times_s)
    assert_echoes_reduce_error(simulation, result, fmri_tcca.denoise(simulation.bold))

    echoes = [make_image(simulation.bold, array) for array in echo_arrays]
    t2_star_s = get_data(fmri_tcca.combine(echoes, echo_times=echo_times_s).t2_star)
    assert np.median(t2_star_s[get_data(simulation.mask) > 0]) == pytest.approx(0.05, rel=0.15)


def test_two_closely_spaced_echoes_unused():
    echo_times_s = [0.028, 0.03]
    simulation = simulate_run(echo_times_s)
    result = fmri_tcca.denoise(simulation.bold, echoes=simulation.echoes, echo_times=echo_times_s)
    assert_echoes_unused(result, fmri_tcca.denoise(simulation.bold), "too close")
