"""Tests of the maximum, minimum and median of quadratic forms."""

import numpy as np
import pytest

from fmri_tcca.core import quadratic_forms


@pytest.mark.parametrize("seed", range(5))
def test_pooling_generalises_scalar_order_statistics(seed):
    """The maximum and minimum bound their inputs in the Loewner order, and the median is exact for 1 × 1 forms."""
    rng = np.random.default_rng(seed)
    forms = rng.standard_normal((3, 5, 5))
    forms += forms.mT
    maximum = quadratic_forms.reduce_maximum(forms)
    minimum = quadratic_forms.compute_minimum(forms[0], forms[1])
    assert np.linalg.eigvalsh(maximum - forms).min() > -1e-9
    assert np.linalg.eigvalsh(forms[:2] - minimum).min() > -1e-9

    scalar_forms = rng.standard_normal((3, 20, 1, 1))
    median = quadratic_forms.compute_median(*scalar_forms)
    np.testing.assert_allclose(median, np.median(scalar_forms, axis=0), atol=1e-12)
