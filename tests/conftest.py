import os

import pytest
from helpers import save_image

import fmri_tcca


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Under CI, fail a test that is skipped for a missing library or program. `skipif` marks are for platforms."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("skipif"):
        report.outcome, report.longrepr = "failed", f"CI must run every test. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def large_simulation():
    """A simulated run with enough voxels for the spatial metrics."""
    return fmri_tcca.simulate(seed=1, shape=(32, 38, 28), volumes=150)


@pytest.fixture(scope="session")
def large_result(large_simulation):
    return fmri_tcca.denoise(large_simulation.bold)


@pytest.fixture(scope="session")
def small_simulation():
    return fmri_tcca.simulate(seed=2, shape=(14, 16, 12), volumes=72)


@pytest.fixture(scope="session")
def small_result(small_simulation):
    return fmri_tcca.denoise(small_simulation.bold)


@pytest.fixture
def bold_path(small_simulation, tmp_path, monkeypatch):
    """The path of `small_simulation` as a file in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    return save_image(
        type(small_simulation.bold)(
            small_simulation.bold.dataobj, small_simulation.bold.affine, small_simulation.bold.header
        ),
        tmp_path / "in.nii.gz",
    )
