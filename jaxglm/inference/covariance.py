"""Model-based, heteroscedasticity-consistent and clustered covariances, and their standard errors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Literal, get_args

import numpy as np
from scipy import sparse
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from jaxglm.arrays import to_dense
from jaxglm.design.frames import ColumnLike
from jaxglm.errors import DataError, DataWarning, check_choice, check_level, emit_warning, format_list
from jaxglm.inference.degeneracy import Degeneracy, find_degeneracy
from jaxglm.inference.diagnostics import compute_leverage
from jaxglm.inference.estimability import Aliasing, find_aliasing, find_nested_columns
from jaxglm.inference.sandwich import MAX_LEVERAGE, compute_leverage_inflation, compute_sandwich
from jaxglm.model import Estimate
from jaxglm.model.estimates import Contrasts, compute_contrast_variances, mask_constrained_variances
from jaxglm.rowwise.evaluation import compute_shape_scores
from jaxglm.runtime.threads import limit_blas_threads

type CovarianceType = Literal["expected", "observed", "HC0", "HC1", "HC2", "HC3"]

_ZERO_VARIANCE_RATIO = 1e-14  # relative to the scale of a covariance; a smaller variance is rounding error


def get_reference_df(estimate: Estimate) -> float:
    """Return the residual degrees of freedom for t and F tests, or inf (z, chi-squared) if the dispersion is known."""
    return estimate.as_batch.reference_df.item()


def compute_two_sided_p_value(statistic: np.ndarray | float, df: np.ndarray | float) -> np.ndarray:
    """Return the two-sided p-value of a t `statistic`, or of a z statistic if `df` is infinite."""
    return 2 * (ndtr(-np.abs(statistic)) if np.all(df == inf) else stdtr(df, -np.abs(statistic)))


def compute_critical_value[Values: np.ndarray | float](level: float, df: Values) -> Values:
    """Return the t quantile for a two-sided interval at `level`, or the scalar normal quantile if `df` is infinite."""
    check_level(level)
    return ndtri((1 + level) / 2) if np.all(df == inf) else stdtrit(df, (1 + level) / 2)


@dataclass(frozen=True, eq=False)
class Covariance:
    """A covariance of `estimate.coordinates`, and the Wald statistics of the coefficients under it."""

    estimate: Estimate
    explicit_matrix: np.ndarray | None = None  # None for the default, which a matrix-free fit computes lazily
    description: str | None = None  # None for the default
    is_robust: bool = False
    degeneracy: Degeneracy | None = None  # None unless this is a singular sandwich
    _reported_subjects: set[str] = field(default_factory=set, repr=False)

    @property
    def df(self) -> float:
        """The degrees of freedom of the t statistics; inf for z statistics."""
        return get_reference_df(self.estimate)

    @cached_property
    def matrix(self) -> np.ndarray:
        """The covariance matrix, (rank, rank)."""
        if self.explicit_matrix is None:
            return self.estimate.dispersion * self.estimate.covariance
        return self.explicit_matrix

    def compute_standard_errors(self, contrasts: Contrasts) -> np.ndarray:
        """Return the standard errors of `contrasts @ coordinates`; NaN, with a warning, for degenerate contrasts."""
        se, is_degenerate = self.compute_se_and_degeneracy(contrasts)
        if is_degenerate.any():
            self.warn_degenerate("some of the requested values")
        return se

    def compute_se_and_degeneracy(self, contrasts: Contrasts) -> tuple[np.ndarray, np.ndarray]:
        """Return the standard errors of `contrasts`, and the mask of those that are NaN because of `degeneracy`."""
        estimate, is_degenerate = self.estimate, np.zeros(contrasts.shape[0], bool)
        if self.explicit_matrix is None and (root := estimate.solution.covariance_root) is not None:
            unscaled_se = np.linalg.norm(contrasts @ root[: contrasts.shape[1]], axis=1)
            return unscaled_se * estimate.dispersion**0.5, is_degenerate
        (variances,) = compute_contrast_variances(self.matrix[None], contrasts)
        if self.degeneracy is not None:
            (model_variances,) = compute_contrast_variances(estimate.covariance[None], contrasts)
            omitted_variances = np.square(contrasts @ self.degeneracy.omitted_root).sum(axis=1)
            dense_contrasts = to_dense(contrasts)
            # A zero contrast, or one that an active constraint fixes, has no variance under any covariance.
            scale = 0 if estimate.active_set is None else np.trace(estimate.covariance)
            has_variance = model_variances > _ZERO_VARIANCE_RATIO * np.vecdot(dense_contrasts, dense_contrasts) * scale
            is_degenerate = has_variance & np.isfinite(estimate.evaluate_contrasts(dense_contrasts))
            is_degenerate &= self.degeneracy.is_degenerate(variances, model_variances, omitted_variances)
        return np.where(is_degenerate, np.nan, np.sqrt(np.maximum(variances, 0))), is_degenerate

    def describe_degeneracy(self, subject: str) -> str:
        """Return a message that explains why the standard errors of `subject` are NaN."""
        assert self.degeneracy is not None
        return f"The {self.description} are NaN for {subject}: {self.degeneracy.reason}"

    def warn_degenerate(self, subject: str) -> None:
        """Emit a DataWarning once per `subject`, because predictions request standard errors once per row block."""
        if subject not in self._reported_subjects:
            self._reported_subjects.add(subject)
            emit_warning(self.describe_degeneracy(subject), DataWarning)

    @cached_property
    def _coefficient_se_and_degeneracy(self) -> tuple[np.ndarray, np.ndarray]:
        with limit_blas_threads(*self.estimate.matrix.shape):
            return self.compute_se_and_degeneracy(self.estimate.basis.sparse_transform)

    @property
    def degenerate_names(self) -> str:
        """The comma-separated names of the finite coefficients whose sandwich variance is degenerate, or ""."""
        if self.degeneracy is None:
            return ""
        names = np.array(self.estimate.model.observations.design.names)
        _, is_degenerate = self._coefficient_se_and_degeneracy
        return format_list(names[is_degenerate & np.isfinite(self.estimate.coef)], max_items=12)

    @cached_property
    def aliasing(self) -> Aliasing:
        """The linear dependencies among the columns of the design."""
        return find_aliasing(self.estimate.basis)

    @cached_property
    def is_absorbed(self) -> np.ndarray:
        """The mask of the coefficients that have no test, because a nested term absorbs their effect."""
        if not self.estimate.basis.aliased.any():
            return self.estimate.basis.aliased
        return find_nested_columns(self.estimate.model.observations.design, self.aliasing)

    @cached_property
    def se(self) -> np.ndarray:
        """The standard error of each coefficient; NaN if it is not finite, is degenerate or is fixed by a bound."""
        se = np.where(np.isfinite(self.estimate.coef), self._coefficient_se_and_degeneracy[0], np.nan)
        if names := self.degenerate_names:
            self.warn_degenerate(names)
        if self.estimate.active_set is not None:
            transform = self.estimate.basis.transform
            (variances,) = mask_constrained_variances(se[None] ** 2, self.matrix[None], transform, np.ones(1, bool))
            se[np.isnan(variances)] = np.nan
        return se

    @cached_property
    def statistic(self) -> np.ndarray:
        """The z or t statistic of each coefficient."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(self.is_absorbed, np.nan, self.estimate.coef / self.se)

    @cached_property
    def p_value(self) -> np.ndarray:
        """The two-sided p-value of each coefficient."""
        return compute_two_sided_p_value(self.statistic, self.df)

    def compute_coefficient_covariance(self) -> np.ndarray:
        """Return the covariance matrix of the coefficients, with NaN for those that have no standard error."""
        transform = np.where(np.isnan(self.se)[:, None], np.nan, to_dense(self.estimate.basis.transform))
        product = transform @ self.matrix @ transform.T
        return (product + product.T) / 2

    def compute_wald_limits(self, level: float, use_t: bool = True) -> np.ndarray:
        """Return the Wald confidence limits at `level`, (coefficients, 2). Without `use_t`, the quantile is normal."""
        half_widths = compute_critical_value(level, self.df if use_t else inf) * self.se
        return self.estimate.coef[:, None] + half_widths[:, None] * [-1, 1]


def compute_covariance(
    estimate: Estimate, kind: CovarianceType | None = None, cluster: ColumnLike | None = None
) -> Covariance:
    """Return the covariance that the public options `type` (here `kind`) and `cluster` select."""
    if kind is not None:
        check_choice("type", kind, get_args(CovarianceType.__value__))
    if kind == "expected":
        estimate.require_expected_information("The expected information is known")
    if kind is None and cluster is None:
        return Covariance(estimate)
    bread = _compute_bread(estimate)  # raises for a matrix-free fit with too many columns, before any pass over X
    if cluster is not None:
        return _compute_clustered_covariance(estimate, bread, kind or "HC0", cluster)
    if kind in ("HC0", "HC1", "HC2", "HC3"):
        return _compute_hc_covariance(estimate, bread, kind)
    if kind == "observed" and estimate.family.has_expected_information:
        matrix = estimate.dispersion * _invert_observed_information(estimate)
        return Covariance(estimate, matrix, "standard errors from the observed information")
    return Covariance(estimate)


def read_cluster_codes(estimate: Estimate, option: ColumnLike, option_name: str) -> tuple[np.ndarray, int]:
    """Return consecutive group codes from `option`, and the group count. Rows of weight zero get the code 0."""
    observations, has_weight = estimate.model.observations, estimate.model.weights > 0
    codes = observations.read_grouping(option, option_name)[0]
    if (is_missing := has_weight & (codes < 0)).any():
        raise DataError(
            f"{option_name}= is missing in rows {format_list(observations.labels[is_missing])}. "
            "Replace the missing values, or drop those rows and refit."
        )
    is_present = np.bincount(codes[has_weight]) > 0
    new_codes = np.cumsum(is_present) - 1
    return np.where(has_weight, new_codes[np.where(has_weight, codes, 0)], 0), int(is_present.sum())


def _invert_observed_information(estimate: Estimate) -> np.ndarray:
    """Invert the observed information on the range of the expected covariance, which excludes fixed directions."""
    eigenvalues, eigenvectors = np.linalg.eigh(estimate.covariance)
    is_free = eigenvalues > _ZERO_VARIANCE_RATIO * eigenvalues.max(initial=0)
    root = (eigenvectors * np.sqrt(np.abs(eigenvalues)))[:, is_free]
    weights = estimate.model.weights * estimate.derivatives.observed
    information = np.asarray(sum((Z.T * weights[rows]) @ Z for rows, Z in estimate.iterate_blocks()))
    return root @ np.linalg.solve(root.T @ information @ root, root.T)


def _compute_hc_covariance(estimate: Estimate, bread: np.ndarray, kind: CovarianceType) -> Covariance:
    """Return the heteroscedasticity-consistent sandwich `kind`, in which each observation is independent."""
    frequencies = estimate.model.frequencies
    row_scales = np.sqrt(frequencies * _compute_hc_inflation(estimate, kind))
    total_score, score_weights = np.zeros(bread.shape[1]), frequencies / np.where(row_scales > 0, row_scales, 1)

    def generate_scores() -> Iterator[np.ndarray]:
        for rows, scores in _generate_score_blocks(estimate, row_scales):
            total_score[:] += score_weights[rows] @ scores  # avoids a second pass over the design
            yield scores

    matrix = compute_sandwich(bread, generate_scores())
    degeneracy = find_degeneracy(estimate, matrix, total_score, cluster_codes=None)
    return Covariance(estimate, matrix, f"robust ({kind}) standard errors", is_robust=True, degeneracy=degeneracy)


def _compute_hc_inflation(estimate: Estimate, kind: CovarianceType) -> np.ndarray | float:
    """Return the small-sample factor of `kind` on each row's squared score."""
    if kind in ("HC0", "HC1"):
        return 1 if kind == "HC0" else estimate.model.nobs / (estimate.df_residual or np.nan)
    estimate.require_expected_information(f"{kind} needs leverages, so use HC1: they are defined")
    hat_values = np.where(estimate.model.weights > 0, compute_leverage(estimate), 0)
    if (has_leverage_one := hat_values >= MAX_LEVERAGE).any():
        labels = format_list(estimate.model.observations.labels[has_leverage_one])
        raise DataError(
            f"type={kind!r} divides by 1 - leverage, and these rows have a leverage of 1: {labels}. "
            "Use type='HC1', or merge their levels with others."
        )
    return compute_leverage_inflation(hat_values, kind)


def _compute_clustered_covariance(
    estimate: Estimate, bread: np.ndarray, kind: CovarianceType, cluster: ColumnLike
) -> Covariance:
    """Return the sandwich of the score totals by `cluster`, with the corrections of R's `sandwich::vcovCL`."""
    if kind not in ("HC0", "HC1"):
        raise ValueError(f"cluster= requires type='HC0' (the default) or 'HC1', got {kind!r}.")
    codes, cluster_count = read_cluster_codes(estimate, cluster, "cluster")
    if cluster_count < 2:
        raise DataError("cluster= must have two or more distinct values, but has one value in all the fitted rows.")
    cluster_scores = np.zeros((cluster_count, bread.shape[1]))
    for rows, scores in _generate_score_blocks(estimate, estimate.model.frequencies):
        block_clusters, block_codes = np.unique(codes[rows], return_inverse=True)
        indicators = sparse.csc_array((np.ones(len(scores)), block_codes, np.arange(len(scores) + 1)))
        cluster_scores[block_clusters] += indicators @ scores
    df_correction = 1 if kind == "HC0" else (estimate.model.nobs - 1) / (estimate.df_residual or np.nan)
    matrix = cluster_count / (cluster_count - 1) * df_correction * compute_sandwich(bread, [cluster_scores])
    by_clause = f" by {cluster}" if isinstance(cluster, str) else ""
    description = f"standard errors clustered{by_clause} ({cluster_count:,} clusters)"
    degeneracy = find_degeneracy(estimate, matrix, cluster_scores.sum(axis=0), codes)
    return Covariance(estimate, matrix, description, is_robust=True, degeneracy=degeneracy)


def _compute_bread(estimate: Estimate) -> np.ndarray:
    """Return the coordinates' rows of the inverse information, with a last column for a jointly estimated shape."""
    inverse, output = estimate.covariance, estimate.solution.output
    if output.shape_sensitivity is None:
        return inverse
    return np.column_stack([inverse, -output.shape_sensitivity[: len(inverse)] / output.shape_information])


def _generate_score_blocks(estimate: Estimate, row_scales: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each row block with the scores of one observation per row, times `row_scales`, in the bread's columns."""
    model, output = estimate.model, estimate.solution.output
    weights = row_scales * model.prior_weights
    eta_scores = np.where(weights > 0, estimate.derivatives.score, 0) * weights
    shape_scores = None
    if output.shape_sensitivity is not None:
        unit_scores = compute_shape_scores(model.family, model.y, estimate.eta, output.shape)
        shape_scores = np.where(weights > 0, unit_scores, 0) * weights
    for rows, Z in estimate.iterate_blocks():
        scores = estimate.compute_coordinate_gradients(Z, eta_scores[..., rows])
        yield rows, scores if shape_scores is None else np.column_stack([scores, shape_scores[rows]])
