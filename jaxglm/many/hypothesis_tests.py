"""Tests of the same hypothesis in every model of a collection."""

import numpy as np
from scipy.linalg import null_space

from jaxglm.design.syntax import parse_formula
from jaxglm.errors import Status
from jaxglm.families import ModelledDispersion
from jaxglm.inference.estimability import find_aliasing
from jaxglm.inference.hypothesis import compute_deviance_drop, compute_scaled_test
from jaxglm.inference.wald import Hypothesis, build_contrast_matrix, compute_wald_test, require_independent
from jaxglm.linalg.basis import compute_gram_schmidt_basis, find_nested_coordinates
from jaxglm.many.multiple_testing import TestColumns
from jaxglm.model import Estimates
from jaxglm.model.collection.base import BatchFitOptions, ModelCollection

_RANK_TOLERANCE = 1e-9  # of a reduced design's coordinates in the full model's basis


def build_coordinate_contrasts(collection: ModelCollection, contrast: Hypothesis) -> np.ndarray:
    """Return `contrast` as linearly independent rows over the coordinates of `collection.basis`."""
    design, basis = collection.template.observations.design, collection.basis
    contrasts = build_contrast_matrix(design, find_aliasing(basis), contrast) @ basis.transform
    require_independent(contrasts)
    return contrasts


def _build_reduced_design(collection: ModelCollection, formula: str) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return the design matrix of the reduced `formula`, and its predictor splits.

    The full model's dispersion terms are retained, unless `formula` gives others after a `|`.
    """
    observations, family = collection.template.observations, collection.template.family
    reduced_design, full_design = (
        observations.encode_nested_formula(formula, list(family.predictor_links)),
        observations.design,
    )
    X, splits = reduced_design.to_dense(), reduced_design.predictor_splits
    if isinstance(family, ModelledDispersion) and parse_formula(formula).args[-1].operator != "|":
        X = np.hstack([X[:, : splits[0]], full_design.to_dense()[:, full_design.predictor_splits[0] :]])
    return X, splits


def compute_null_basis(collection: ModelCollection, reduced: str | None, contrast: Hypothesis | None) -> np.ndarray:
    """Return an orthonormal basis of the null model, given by `reduced` or `contrast`, in the full coordinates."""
    if reduced is None and contrast is not None:
        contrasts = build_coordinate_contrasts(collection, contrast)
        return null_space(contrasts / np.linalg.norm(contrasts, axis=1, keepdims=True))
    if reduced is None or contrast is not None:
        raise ValueError("Give the hypothesis as either reduced=, a formula, or contrast=, and not both.")
    full_formula, basis = collection.template.observations.formula, collection.basis
    (X, splits), is_used = _build_reduced_design(collection, reduced), collection.template.weights > 0
    coordinates = find_nested_coordinates(X[is_used], splits, collection.columns.T[is_used], basis.predictor_splits)
    if coordinates is None:
        raise ValueError(f"reduced={reduced!r} is not nested in {full_formula!r}: it has terms that the fits lack.")
    null_basis = coordinates @ compute_gram_schmidt_basis(coordinates, _RANK_TOLERANCE).transform
    if null_basis.shape[1] == basis.rank:
        raise ValueError(f"reduced={reduced!r} drops nothing from {full_formula!r}, so there is nothing to test.")
    return null_basis


def run_deviance_tests(
    collection: ModelCollection, full: Estimates, null_basis: np.ndarray, is_quasi: bool
) -> TestColumns:
    """Test `full` against `null_basis`: by likelihood ratio or, if `is_quasi`, by F at each full model's theta."""
    family = collection.template.family
    fixed_shapes = np.nan_to_num(full.output.shape) if is_quasi and family.estimates_shape else None
    null = collection.fit(BatchFitOptions(null_basis, fixed_shapes))
    df, deviance_drop = (
        full.ranks - null.ranks,
        compute_deviance_drop(full, null, family.estimates_shape and not is_quasi),
    )
    status = np.where(full.is_converged & ~null.is_converged, null.status_names, collection.compute_statuses(full))
    columns: TestColumns = {"df": np.where(np.isnan(deviance_drop), np.nan, df)}
    if is_quasi or family.estimates_dispersion:
        df_residual = collection.nobs - full.ranks
        columns["df_residual"] = np.where(full.is_converged & (df_residual > 0), df_residual, np.nan)
    # The Cox-Reid theta has absorbed the dispersion, which is 1 here, so F only allows for its uncertainty.
    # Dividing by deviance / df as well would reject 12% of true nulls among small counts.
    with np.errstate(divide="ignore", invalid="ignore"):
        scaled_drop = deviance_drop / full.dispersions
        statistic, p_value = compute_scaled_test(scaled_drop, df, columns.get("df_residual", np.inf))
    return columns | {"statistic": statistic, "p_value": p_value, "status": status}


def run_wald_tests(estimates: Estimates, contrasts: np.ndarray) -> TestColumns:
    """Test that `contrasts` are all zero. The result is NaN where one is not finite, or the fit is on a boundary."""
    values = estimates.evaluate_contrasts(contrasts)
    is_interior = estimates.output.status != Status.BOUNDARY
    is_testable = np.isfinite(values).all(axis=1) & (estimates.dispersions > 0) & is_interior
    statistic, p_value = np.full((2, len(values)), np.nan)
    statistic[is_testable], p_value[is_testable] = compute_wald_test(
        contrasts, values[is_testable], estimates.covariances[is_testable], estimates.reference_df[is_testable]
    )
    columns: TestColumns = {"df": np.full(len(values), len(contrasts)), "statistic": statistic, "p_value": p_value}
    if len(contrasts) > 1:
        return columns
    se = np.where(is_testable, estimates.compute_standard_errors(contrasts)[:, 0], np.nan)
    return {"estimate": values[:, 0], "se": se} | columns
