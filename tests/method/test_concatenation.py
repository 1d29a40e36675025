"""Concatenated runs are detected and denoised separately."""

import numpy as np
import pytest
from helpers import get_data, make_image

import fmri_tcca

SHAPE = (24, 28, 20)


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=31, shape=SHAPE, volumes=120)


@pytest.fixture(scope="module")
def runs(simulation):
    """The values of two runs of one head, whose voxel intensities differ by about 10%."""
    second_run = get_data(fmri_tcca.simulate(seed=31, shape=SHAPE, volumes=90).bold)
    voxel_gains = 1 + 0.1 * np.random.default_rng(0).standard_normal((*SHAPE, 1), "f4")
    return get_data(simulation.bold), second_run * voxel_gains


@pytest.fixture(scope="module")
def separate_outputs(simulation, runs):
    return [get_data(fmri_tcca.denoise(make_image(simulation.bold, run)).cleaned) for run in runs]


@pytest.mark.parametrize("run_starts", [None, [123]])
def test_concatenated_runs_match_separate_runs(simulation, runs, separate_outputs, run_starts, tmp_path):
    first_run, second_run = runs
    first_dummies = 1.2 * first_run[..., :3]
    second_dummies = 1.2 * second_run[..., :2]
    image = make_image(simulation.bold, np.concatenate([first_dummies, first_run, second_dummies, second_run], 3))

    result = fmri_tcca.denoise(image, tmp_path / "out.nii", run_starts=run_starts, report=True)
    assert result.sidecar["RunStarts"] == [0, 123]
    assert result.sidecar["DummyVolumes"] == [0, 1, 2]
    assert result.sidecar["WreckedVolumes"] == [123, 124]

    output = get_data(result.cleaned)
    brain_mask = get_data(simulation.mask) > 0
    for expected, volumes in zip(separate_outputs, [slice(3, 123), slice(125, None)]):
        difference = output[..., volumes] - expected
        assert difference[brain_mask].std() < 2  # The thermal noise has a standard deviation of 10.

    np.testing.assert_array_equal(get_data(fmri_tcca.apply(image, tmp_path / "out").cleaned), output)
    assert fmri_tcca.denoise(image, run_starts=[0]).sidecar["RunStarts"] == [0]
