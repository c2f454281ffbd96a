"""scikit-learn estimators, for pipelines and parameter searches. They require the `sklearn` extra."""

from dataclasses import replace
from typing import Self, override

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import assert_all_finite, check_is_fitted, validate_data

from jaxglm.design import read_arrays
from jaxglm.design.matrix import encode_matrix
from jaxglm.errors import DataWarning, emit_warning, format_list
from jaxglm.families import Family, FamilyName, as_family
from jaxglm.families.links import Link, LinkName
from jaxglm.fit import fit_model
from jaxglm.model import specify_model
from jaxglm.rowwise.evaluation import compute_means

type _Features = ArrayLike | pd.DataFrame | sparse.sparray | sparse.spmatrix
type _ValidatedFeatures = np.ndarray | sparse.csr_array | sparse.csr_matrix

_RECESSION_STEP_LENGTH = 1e4  # replaces the infinite step along the direction of recession of a separated fit


class _GLMEstimator(BaseEstimator):
    """The fitting and prediction that the regressor and the classifier share."""

    family: FamilyName | Family
    link: LinkName | Link | None
    fit_intercept: bool

    def _build_design(self, X: _ValidatedFeatures) -> _ValidatedFeatures:
        if not self.fit_intercept:
            return X
        ones = np.ones((X.shape[0], 1))
        return sparse.hstack([ones, X], format="csr") if sparse.issparse(X) else np.hstack([ones, X])

    def _fit_coefficients(self, X: _ValidatedFeatures, y: np.ndarray, sample_weight: ArrayLike | None) -> np.ndarray:
        """Set `fit_`, and return the intercept and the coefficients, with 0 for each that is absent or aliased."""
        if sample_weight is not None:
            assert_all_finite(weights := np.asarray(sample_weight, float), input_name="sample_weight")
            sample_weight = weights if weights.ndim else sample_weight
        observations = read_arrays(self._build_design(X), y, weights=sample_weight)
        feature_names = getattr(self, "feature_names_in_", [f"x{index + 1}" for index in range(X.shape[1])])
        names = [*["(Intercept)"] * self.fit_intercept, *feature_names]
        design = encode_matrix(observations.design.values, names, observations.design.row_indices)
        self.fit_ = fit_model(specify_model(replace(observations, design=design), as_family(self.family, self.link)))
        coef = np.where(self.fit_._estimate.basis.aliased, 0, self.fit_.coef)
        return coef if self.fit_intercept else np.append(0, coef)

    def _predict_eta(self, X: _Features) -> np.ndarray:
        """Return the linear predictor of each row of `X`, which is large but finite under separation."""
        check_is_fitted(self)
        design = self._build_design(validate_data(self, X, accept_sparse="csr", dtype=float, reset=False))
        estimate = self.fit_._estimate
        coordinates = estimate.coordinates
        if estimate.separation is not None:
            coordinates = coordinates + _RECESSION_STEP_LENGTH * estimate.separation.recession_direction
        return design @ (estimate.basis.transform @ coordinates)

    def _predict_means(self, X: _Features) -> np.ndarray:
        """Return a finite mean for each row of `X`, as scikit-learn requires, even where the model gives none."""
        eta, estimate = self._predict_eta(X), self.fit_._estimate
        valid_eta = np.clip(eta, *estimate.family.eta_range)
        means = compute_means(estimate.family, valid_eta)
        if len(invalid_rows := np.flatnonzero((valid_eta != eta) | np.isinf(means))):
            emit_warning(
                f"The mean is outside the range of the {estimate.family.name} family in rows "
                f"{format_list(invalid_rows)}. They get the nearest valid mean or, instead of infinity, the largest "
                "fitted one. Use link='log'.",
                DataWarning,
            )
            means[np.isinf(means)] = np.nanmax(estimate.row_values.mean)
        return means

    @override
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class GLMRegressor(RegressorMixin, _GLMEstimator):
    """An unpenalised GLM of any family with one linear predictor.

    Parameters
    ----------
    family : str or Family, default "gaussian"
        The response distribution, as in `jaxglm.glm`.
    link : str or Link, optional
        The link function. By default, that of `family`.
    fit_intercept : bool, default True
        Whether to add an intercept column to `X`.

    Attributes
    ----------
    coef_ : numpy.ndarray of shape (n_features,)
        The coefficients: 0 for an aliased column, and infinite under separation.
    intercept_ : float
        The intercept, or 0 without `fit_intercept`.
    fit_ : jaxglm.Fit
        The complete fit, with standard errors and tests. Its coefficients are labelled by feature.

    Examples
    --------
    >>> from jaxglm.sklearn import GLMRegressor
    >>> model = GLMRegressor(family="poisson").fit([[0], [0], [1]], [1, 3, 6])
    >>> model.fit_.coef.round(3).to_dict()
    {'(Intercept)': 0.693, 'x1': 1.099}
    """

    def __init__(
        self,
        family: FamilyName | Family = "gaussian",
        *,
        link: LinkName | Link | None = None,
        fit_intercept: bool = True,
    ) -> None:
        self.family, self.link, self.fit_intercept = family, link, fit_intercept

    def fit(self, X: _Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model by maximum likelihood.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The features.
        y : array_like of shape (n_samples,)
            The response.
        sample_weight : array_like of shape (n_samples,), optional
            Prior weights, as `weights` in `jaxglm.glm`.

        Returns
        -------
        GLMRegressor
            This estimator.

        Raises
        ------
        ValueError
            If an input is not finite, or `y` is outside the support of `family`.

        Examples
        --------
        >>> from jaxglm.sklearn import GLMRegressor
        >>> GLMRegressor(family="poisson").fit([[0], [0], [1]], [1, 3, 6]).coef_.round(3).tolist()
        [1.099]
        """
        features, response = validate_data(self, X, y, accept_sparse="csr", dtype=float, y_numeric=True)
        coef = self._fit_coefficients(features, response, sample_weight)
        self.intercept_, self.coef_ = float(coef[0]), coef[1:]
        return self

    def predict(self, X: _Features) -> np.ndarray:
        """Predict the mean response.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The features.

        Returns
        -------
        numpy.ndarray of shape (n_samples,)
            Finite means. With a `DataWarning`, a mean outside the range of `family` becomes the nearest valid one,
            and an infinite mean becomes the largest fitted one.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If `fit` has not been called.

        Examples
        --------
        >>> from jaxglm.sklearn import GLMRegressor
        >>> GLMRegressor(family="poisson").fit([[0], [0], [1]], [1, 3, 6]).predict([[1]]).round(6).tolist()
        [6.0]
        """
        return self._predict_means(X)

    @override
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = as_family(self.family).support[0] >= 0
        return tags


class GLMClassifier(ClassifierMixin, _GLMEstimator):
    """An unpenalised binomial GLM for two classes. For more, wrap it in `OneVsRestClassifier`.

    Parameters
    ----------
    link : str or Link, optional
        The link function. By default, "logit".
    fit_intercept : bool, default True
        Whether to add an intercept column to `X`.

    Attributes
    ----------
    classes_ : numpy.ndarray of shape (2,)
        The sorted class labels. The model is for the probability of the second.
    coef_ : numpy.ndarray of shape (1, n_features)
        The coefficients: 0 for an aliased column, and infinite under separation.
    intercept_ : numpy.ndarray of shape (1,)
        The intercept, or 0 without `fit_intercept`.
    fit_ : jaxglm.Fit
        The complete fit, with standard errors and tests. Its coefficients are labelled by feature.

    Examples
    --------
    >>> from jaxglm.sklearn import GLMClassifier
    >>> GLMClassifier().fit([[0]] * 3 + [[1]] * 3, list("aababb")).classes_.tolist()
    ['a', 'b']
    """

    family = "binomial"

    def __init__(self, *, link: LinkName | Link | None = None, fit_intercept: bool = True) -> None:
        self.link, self.fit_intercept = link, fit_intercept

    def fit(self, X: _Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the probability of the second of `classes_` by maximum likelihood.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The features.
        y : array_like of shape (n_samples,)
            The class labels.
        sample_weight : array_like of shape (n_samples,), optional
            Prior weights, as `weights` in `jaxglm.glm`.

        Returns
        -------
        GLMClassifier
            This estimator.

        Raises
        ------
        ValueError
            If an input is not finite, or the rows of nonzero weight do not have exactly two classes.

        Examples
        --------
        >>> from jaxglm.sklearn import GLMClassifier
        >>> GLMClassifier().fit([[0]] * 3 + [[1]] * 3, list("aababb")).coef_.round(3).tolist()
        [[1.386]]
        """
        features, labels = validate_data(self, X, y, accept_sparse="csr", dtype=float)
        check_classification_targets(labels)
        if (target_type := type_of_target(labels, input_name="y")) != "binary":
            raise ValueError(f"Only binary classification is supported. The type of the target is {target_type}.")
        self.classes_, outcomes = np.unique(labels, return_inverse=True)
        weights = np.asarray(sample_weight)
        weighted_outcomes = outcomes[weights != 0] if weights.shape == labels.shape else outcomes
        if len(np.unique(weighted_outcomes)) == 1:
            raise ValueError("y has only one class in the rows of nonzero sample_weight, and two are required.")
        coef = self._fit_coefficients(features, outcomes, sample_weight)
        self.intercept_, self.coef_ = coef[:1], coef[None, 1:]
        return self

    def predict_proba(self, X: _Features) -> np.ndarray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The features.

        Returns
        -------
        numpy.ndarray of shape (n_samples, 2)
            The probabilities, in the order of `classes_`.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If `fit` has not been called.

        Examples
        --------
        >>> from jaxglm.sklearn import GLMClassifier
        >>> GLMClassifier().fit([[0]] * 3 + [[1]] * 3, list("aababb")).predict_proba([[1]]).round(3).tolist()
        [[0.333, 0.667]]
        """
        probabilities = self._predict_means(X)
        return np.column_stack([1 - probabilities, probabilities])

    def predict(self, X: _Features) -> np.ndarray:
        """Predict the more probable class.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The features.

        Returns
        -------
        numpy.ndarray of shape (n_samples,)
            Labels from `classes_`. A tie gives the first.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If `fit` has not been called.

        Examples
        --------
        >>> from jaxglm.sklearn import GLMClassifier
        >>> GLMClassifier().fit([[0]] * 3 + [[1]] * 3, list("aababb")).predict([[0], [1]]).tolist()
        ['a', 'b']
        """
        is_second_class = self._predict_means(X) > 0.5
        return self.classes_[is_second_class.astype(int)]

    @override
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags
