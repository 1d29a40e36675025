"""Matching stored time courses to the acquisition that they were computed from."""

import numpy as np

from fmri_tcca.method.diagnostics import matching
from fmri_tcca.method.run_context import RunContext, VoxelLayout
from fmri_tcca.method.volumes import VolumeSelection


def test_shared_task_does_not_match_acquisition():
    """Another run of the same task shares two of the ten time courses."""
    rng = np.random.default_rng(0)
    time_courses, other_time_courses = rng.standard_normal((2, 120, 10))
    other_time_courses[:, :2] = time_courses[:, :2]
    maps = 10 * rng.standard_normal((800, 10))
    noise = rng.standard_normal((800, 120))
    series = (1000 + maps @ time_courses.T + noise).astype("f4")
    context = RunContext(2.0, VolumeSelection(np.ones(120, bool)), VoxelLayout(800))
    assert matching.is_same_acquisition(series, context, time_courses)
    assert not matching.is_same_acquisition(series, context, other_time_courses)
