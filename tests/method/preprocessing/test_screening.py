"""Detection of dummy volumes, and of series that are not BOLD magnitude images."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import detrend_series, get_data, make_image, run_cli, save_image, write_json
from scipy import ndimage

import fmri_tcca

SHAPE = (24, 28, 20)
VOLUME_COUNT = 120


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=31, shape=SHAPE, volumes=VOLUME_COUNT)


@pytest.fixture(scope="module")
def low_noise_simulation():
    return fmri_tcca.simulate(seed=31, shape=SHAPE, volumes=VOLUME_COUNT, movement=0.5, thermal_noise=0.5, scalp=True)


def apply_cyclic_gains(bold, gains):
    """Return `bold` with successive volumes multiplied by the elements of `gains`, cyclically."""
    return bold * np.resize(gains, VOLUME_COUNT)


def simulate_phase(bold, minimum, maximum):
    """Return a phase image from `minimum` to `maximum`: a spatial ramp in the head of `bold`, and random outside."""
    phase_ramp = np.indices(SHAPE).sum(0)[..., None] / 4
    real_noise, imaginary_noise = np.random.default_rng(0).standard_normal((2, *bold.shape))
    complex_signal = (bold > 300) * 50 * np.exp(1j * phase_ramp) + real_noise + 1j * imaginary_noise
    normalised_phase = 0.5 + np.angle(complex_signal) / (2 * np.pi)
    return minimum + (maximum - minimum) * normalised_phase


@pytest.mark.parametrize("dummy_count", [11, 20])
def test_many_dummy_volumes_detected(simulation, dummy_count):
    bold = get_data(simulation.bold)
    bold[..., :dummy_count] *= np.linspace(1.4, 1.03, dummy_count, dtype="f4")
    result = fmri_tcca.denoise(make_image(simulation.bold, bold, tr=0.7))
    assert result.sidecar["DummyVolumes"] == list(range(dummy_count))


@pytest.mark.parametrize("dummy_count", [0, 2])
@pytest.mark.parametrize("has_reduced_variance", [False, True])
def test_initial_gas_challenge_block_retained(low_noise_simulation, dummy_count, has_reduced_variance):
    """A run that starts during a block has bright initial volumes, which are not dummy volumes."""
    response = ndimage.gaussian_filter1d(1.0 * (np.arange(VOLUME_COUNT) % 60 < 18), 1.5)
    bold = get_data(low_noise_simulation.bold)
    if has_reduced_variance:  # The blocks then deviate from the baseline as much as outliers do.
        bold = 0.3 * bold + 0.7 * bold.mean(3, keepdims=True)
    bold *= 1 + 0.045 * response
    bold[..., :dummy_count] *= [1.2, 1.05][:dummy_count]
    brain_mask = get_data(low_noise_simulation.mask) > 0

    def measure_response(values):
        global_signal = values[brain_mask].mean(0)
        return detrend_series(global_signal[2:]) @ response[2:]

    result = fmri_tcca.denoise(make_image(low_noise_simulation.bold, bold))
    assert result.sidecar["DummyVolumes"] == list(range(dummy_count))
    assert result.sidecar["WreckedVolumes"] == []
    assert measure_response(get_data(result.cleaned)) / measure_response(bold) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        pytest.param(partial(apply_cyclic_gains, gains=[1, 0.995]), "every 2 volumes", id="asl"),
        pytest.param(partial(apply_cyclic_gains, gains=[1, 0.7, 0.45]), "every 3 volumes", id="interleaved-echoes"),
        pytest.param(partial(simulate_phase, minimum=-np.pi, maximum=np.pi), "phase image", id="phase-radians"),
        pytest.param(partial(simulate_phase, minimum=0, maximum=4095), "phase image", id="phase-12-bit"),
    ],
)
def test_non_bold_series_rejected(simulation, transform, message):
    image = make_image(simulation.bold, transform(get_data(simulation.bold)))
    with pytest.raises(fmri_tcca.InputError, match=message):
        fmri_tcca.denoise(image)


def test_alternation_accepted_when_declared_bold(low_noise_simulation, tmp_path, monkeypatch):
    """`--assume-bold`, a BIDS name or a sidecar rules out ASL, but a BIDS name does not rule out interleaved echoes."""
    monkeypatch.chdir(tmp_path)
    bold = get_data(low_noise_simulation.bold)
    brain_mask = get_data(low_noise_simulation.mask) > 0
    alternation = (-1) ** np.arange(VOLUME_COUNT)
    image = make_image(low_noise_simulation.bold, bold * (1 + 0.004 * alternation).astype("f4"))
    save_image(image, Path("in.nii"))
    assert "--assume-bold" in run_cli("denoise", "in.nii", "rejected.nii", status=3)

    run_cli("denoise", "in.nii", "by_flag.nii", "--assume-bold")
    run_cli("apply", "in.nii", "by_flag", "reapplied.nii")
    run_cli("denoise", save_image(image, Path("sub-01_task-rest_bold.nii")), "by_filename.nii")
    write_json(Path("in.json"), TaskName="rest")
    run_cli("denoise", "in.nii", "by_sidecar.nii")

    def measure_alternation(source):
        return get_data(source)[brain_mask].mean(0) @ alternation

    for output_name in ("by_flag.nii", "reapplied.nii", "by_filename.nii", "by_sidecar.nii"):
        assert abs(measure_alternation(Path(output_name))) < 0.1 * measure_alternation(image)

    echoes_image = make_image(low_noise_simulation.bold, apply_cyclic_gains(bold, np.float32([1, 0.6])))
    echoes_path = save_image(echoes_image, Path("sub-02_task-rest_bold.nii"))
    assert "every 2 volumes" in run_cli("denoise", echoes_path, "echoes.nii", status=3)
