"""A single fit: select the form of the design, whiten it, and maximise the likelihood."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy import sparse

from jaxglm import tuning
from jaxglm.design import Design
from jaxglm.execution.blocked_design import BlockedDesign
from jaxglm.execution.plan import DesignForm, select_design_form
from jaxglm.execution.sources import CategoricalSource, DenseSource, RowSource, SparseSource
from jaxglm.execution.whitening import whiten_blocked_design
from jaxglm.linalg.basis import Basis, compute_orthonormal_basis
from jaxglm.model.estimate import Estimate
from jaxglm.model.matrix_free import maximize_matrix_free
from jaxglm.model.problems import DesignMatrix, build_single_problem
from jaxglm.model.specification import Model
from jaxglm.recovery.policy import maximize_likelihood
from jaxglm.runtime.devices import get_default_devices, has_float64
from jaxglm.runtime.threads import limit_blas_threads


def estimate_model(model: Model) -> Estimate:
    """Return the maximum-likelihood estimate of `model`."""
    _check_fittable(model)
    design, has_weight = model.observations.design, model.weights > 0
    Z: DesignMatrix
    with limit_blas_threads(*design.shape):
        form = select_design_form(model.family, design.shape, model.solver, isinstance(design.values, RowSource))
        if form == "matrix_free":
            problem = build_single_problem(model, _build_blocked_design(design))
            basis, Z, solution = maximize_matrix_free(problem, design.intercept_index)
        else:
            basis, Z = _whiten_design(model, has_weight, form)
            problem = build_single_problem(model, Z, basis.predictor_splits)
            solution = maximize_likelihood(problem._replace(lbfgs=model.solver == "lbfgs" or None))
        undetermined_rows = _find_undetermined_rows(design, basis, has_weight)
    assert solution.plan is not None
    # If the fit fell back to float64, its refits start in float64.
    model = replace(model, float32=model.float32 and solution.plan.precision == "float32")
    return Estimate(model, basis, Z, solution, undetermined_rows)


def _check_fittable(model: Model) -> None:
    """Raise ValueError if the family of `model` does not match its design, or if its solver cannot fit that design."""
    design, family = model.observations.design, model.family
    if len(design.predictor_splits) + 1 != len(family.predictor_links):
        raise ValueError(f"{family!r} has several linear predictors, so it needs a formula for them.")
    if names := [name for name, value in family.get_arguments().items() if np.ndim(value)]:
        raise ValueError(f"A single fit requires a scalar {names[0]}; glm_many takes one value for each model.")
    column_count = design.shape[1]
    if column_count > tuning.MAX_GRAM_COLUMNS and (model.solver == "irls" or not family.supports_irls):
        subject = "solver='irls'" if family.supports_irls else f"The {family.name} family"
        raise ValueError(
            f"{subject} is limited to {tuning.MAX_GRAM_COLUMNS:,} columns, and the design has {column_count:,}."
        )


def _whiten_design(model: Model, has_weight: np.ndarray, form: DesignForm) -> tuple[Basis, DesignMatrix]:
    """Return a basis that is orthonormal over the rows with `has_weight`, and the design of `model` in that basis."""
    design = model.observations.design
    if form == "blocked":
        is_float32 = model.float32 or not has_float64(get_default_devices()[0])
        return whiten_blocked_design(_build_blocked_design(design), has_weight, is_float32)
    X = design.to_dense()
    basis = compute_orthonormal_basis(X if has_weight.all() else X[has_weight], design.predictor_splits)
    return basis, (basis.transform.T @ X.T).T


def _build_blocked_design(design: Design) -> BlockedDesign:
    """Return `design` in its original columns, without forming its matrix."""
    values = design.values
    if isinstance(values, Mapping):
        numeric_columns, column_indices, groups = design.to_categorical()
        return BlockedDesign.from_source(
            CategoricalSource.from_columns(numeric_columns, column_indices, groups)
            if groups
            else DenseSource(numeric_columns)
        )
    if not isinstance(values, RowSource):
        values = SparseSource(values) if sparse.issparse(values) else DenseSource(values)
    return BlockedDesign.from_source(values, design.row_indices)


def _find_undetermined_rows(design: Design, basis: Basis, has_weight: np.ndarray) -> np.ndarray:
    """Return the indices of the rows of weight zero that lie outside the row space of the others."""
    if has_weight.all() or not basis.aliased.any():
        return np.zeros(0, int)
    rows = np.flatnonzero(~has_weight)
    if design.predictor_splits:
        return rows[~basis.is_estimable(design.take_rows(rows).to_dense())]
    X = _build_blocked_design(design)
    size = min(max(tuning.HOST_BLOCK_ELEMENTS // basis.aliased.sum(), 1), X.source.block_size)
    blocks = (X.source.read_rows(X.to_source_rows(rows[start : start + size])) for start in range(0, len(rows), size))
    return rows[~np.concatenate([basis.is_estimable(block) for block in blocks])]
