"""Temporal CCA and continuum regression as scikit-learn estimators.

`X` has shape (volume_count, feature_count), with its rows in temporal order.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, RegressorMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from fmri_tcca.core import cca, pca, regression, temporal_cca
from fmri_tcca.core.linalg import Array

MIN_VOLUMES_PER_COMPONENT = 3  # with fewer, white noise alone gives high canonical autocorrelations


class TemporalCCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Uncorrelated linear combinations of the features, ranked by their autocorrelation.

    Parameters
    ----------
    n_components : int, optional
        The number of principal components to which the data are reduced first. Default: all, up to a third of the
        number of rows, above which white noise alone gives high autocorrelations.
    lag : int or sequence of int
        The lag of the autocorrelation, in rows. The autocorrelations at several lags are averaged.

    Attributes
    ----------
    autocorrelations_ : array
        The autocorrelation of each component, in descending order.
    components_ : array
        The weights, with shape (component_count, feature_count).
    mixing_ : array
        The maps, with shape (feature_count, component_count).
    mean_ : array
        The mean of each feature.

    Examples
    --------
    >>> import numpy as np
    >>> from fmri_tcca import TemporalCCA
    >>> x = np.sin(np.arange(200) / 5)[:, None] + np.random.default_rng(0).standard_normal((200, 30))
    >>> TemporalCCA(n_components=5).fit(x).autocorrelations_[0].round(1)
    np.float64(0.9)
    """

    def __init__(self, n_components: int | None = None, lag: int | Sequence[int] = 1) -> None:
        """Store the parameters, which `fit` validates."""
        self.n_components = n_components
        self.lag = lag

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Fit the components to `X`, of shape (volume_count, feature_count), ignoring `y`."""
        lags = [int(lag) for lag in np.atleast_1d(self.lag)]
        if min(lags) < 1:
            raise ValueError(f"`lag` must be at least 1; got {self.lag}.")
        if self.n_components is not None and self.n_components < 1:
            raise ValueError(f"`n_components` must be at least 1, or None; got {self.n_components}.")
        x = validate_data(self, X, dtype=[np.float64, np.float32], ensure_min_samples=max(lags) + 1)
        self.mean_ = x.mean(0)
        centred = x - x.mean(0, dtype=float)
        component_count = self.n_components or max(len(x) // MIN_VOLUMES_PER_COMPONENT, 1)
        axes, _ = pca.compute_principal_axes(centred, component_count)
        scores = centred @ axes
        axes = axes.astype(x.dtype)
        self.autocorrelations_, weights = temporal_cca.fit_temporal_cca(scores, lags)
        signs = cca.compute_skewness_signs(scores @ weights)
        # The CCA weights give unit norm, and this factor converts that to unit sample variance.
        weights = (weights * signs * np.sqrt(len(x) - 1)).astype(x.dtype)
        self.components_ = weights.T @ axes.T
        self.mixing_ = axes @ np.linalg.pinv(weights).T
        self._n_features_out = len(self.components_)
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Return the component time courses of `X`, with shape (volume_count, component_count)."""
        check_is_fitted(self)
        time_courses: Array = (validate_data(self, X, reset=False) - self.mean_) @ self.components_.T
        return time_courses

    def inverse_transform(self, X: ArrayLike) -> Array:
        """Return the data, of shape (volume_count, feature_count), that the component time courses `X` represent.

        `X` has shape (volume_count, component_count). The inverse of `transform(data)` is the projection of `data`
        onto the retained principal components, plus `mean_`.
        """
        check_is_fitted(self)
        time_courses = check_array(X, dtype=[np.float64, np.float32])
        if time_courses.shape[1] != len(self.components_):
            raise ValueError(
                f"`X` must have one column per component ({len(self.components_)}); got {time_courses.shape[1]}."
            )
        reconstruction: Array = time_courses @ self.mixing_.T + self.mean_
        return reconstruction


class ContinuumRegression(RegressorMixin, BaseEstimator):
    """Regression on latent variables: least squares at `alpha` = 1, PLS at 0.5, principal components at 0.

    Parameters
    ----------
    n_components : int
        The number of latent variables.
    alpha : float or sequence of float
        One value from 0 to 1, or one for each latent variable.

    Attributes
    ----------
    coef_ : array
        The coefficient of each feature.
    intercept_ : float
        The constant term.

    Examples
    --------
    >>> import numpy as np
    >>> from fmri_tcca import ContinuumRegression
    >>> x = np.random.default_rng(0).standard_normal((50, 3))
    >>> ContinuumRegression(n_components=1, alpha=1).fit(x, x @ [1, 2, 3]).coef_.round(6)
    array([1., 2., 3.])
    """

    def __init__(self, n_components: int = 2, alpha: float | Sequence[float] = 0.5) -> None:
        """Store the parameters, which `fit` validates."""
        self.n_components = n_components
        self.alpha = alpha

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit `y`, of shape (volume_count,), from `X`, of shape (volume_count, feature_count)."""
        alphas = np.atleast_1d(self.alpha)
        if self.n_components < 1:
            raise ValueError(f"`n_components` must be at least 1; got {self.n_components}.")
        if len(alphas) not in (1, self.n_components):
            raise ValueError(
                f"`alpha` must have 1 value or `n_components` ({self.n_components}) values; got {len(alphas)}."
            )
        if not ((alphas >= 0) & (alphas <= 1)).all():
            raise ValueError(f"`alpha` must be from 0 to 1; got {self.alpha}.")
        x, response = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        problem = regression.build_problem(x, response)
        self.coef_, self.intercept_ = problem.fit_coefficients(np.resize(alphas, self.n_components).tolist())
        return self

    def __sklearn_tags__(self) -> Any:
        """Return the estimator tags, with `poor_score` set."""
        tags = super().__sklearn_tags__()
        # scikit-learn's estimator checks assume that `alpha` is a ridge penalty, and set it to 0.01.
        tags.regressor_tags.poor_score = True
        return tags

    def predict(self, X: ArrayLike) -> Array:
        """Return the predicted response for `X`, with shape (volume_count,)."""
        check_is_fitted(self)
        prediction: Array = validate_data(self, X, reset=False) @ self.coef_ + self.intercept_
        return prediction
