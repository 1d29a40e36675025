"""Isolate a task response that was assigned to an artefact group, as a fast periodic stimulus can be.

CCA cannot separate it from an artefact of a similar frequency, and would leave part of it in a noise component.
"""

from collections.abc import Sequence

import numpy as np

from fmri_tcca.core.linalg import Array, orthonormalise_columns
from fmri_tcca.method.classification.rules import TASK_RELATED


def isolate_task(time_courses: Array, groups: Sequence[Array], task_regressors: Array) -> tuple[Array, list[Array]]:
    """Return new time courses and groups, in which the combinations that follow the task belong to no group.

    Both matrices have one row for each volume, and each of `groups` holds column indices of `time_courses`. Within a
    group, the remaining time courses are uncorrelated with the part of the task that was isolated.
    """
    task_basis = orthonormalise_columns(task_regressors)
    time_courses = time_courses.copy()
    remaining_groups = []
    for indices in groups:
        group_basis = np.linalg.qr(time_courses[:, indices])[0]
        rotation, correlations, _ = np.linalg.svd(group_basis.T @ task_basis)
        task_count = np.count_nonzero(correlations**2 > TASK_RELATED.threshold)
        if task_count:
            time_courses[:, indices] = group_basis @ rotation
        remaining_groups.append(indices[task_count:])
    return time_courses, remaining_groups
