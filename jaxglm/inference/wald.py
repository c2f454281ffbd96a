"""Wald tests of terms, coefficients and linear contrasts."""

from collections.abc import Mapping, Sequence
from math import nan

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxglm.design import Design
from jaxglm.errors import format_list
from jaxglm.inference.covariance import Covariance
from jaxglm.inference.degeneracy import MAX_OMITTED_FRACTION
from jaxglm.inference.estimability import Aliasing, list_terms
from jaxglm.inference.hypothesis import HypothesisTest, compute_scaled_test, describe_reference_distribution
from jaxglm.spellings import suggest_names

type NamedWeights = Mapping[str, float] | pd.Series
type Hypothesis = str | Sequence[str] | NamedWeights | Sequence[NamedWeights] | pd.DataFrame | ArrayLike


def run_wald_test(covariance: Covariance, hypothesis: Hypothesis, value: ArrayLike) -> HypothesisTest:
    """Test jointly that the contrasts of `hypothesis` equal `value`, under `covariance`."""
    estimate = covariance.estimate
    design = estimate.model.observations.design
    coef_contrasts = build_contrast_matrix(design, covariance.aliasing, hypothesis)
    df, is_tested = len(coef_contrasts), coef_contrasts.any(axis=0)
    if np.shape(value) not in ((), (df,)):
        raise ValueError(
            f"value must be a scalar or have one entry for each of the {df} contrasts, got shape {np.shape(value)}."
        )
    contrasts = coef_contrasts @ estimate.basis.transform
    estimates = estimate.evaluate_contrasts(contrasts)
    if not np.isfinite(estimates).all():
        names = format_list(np.array(design.names)[is_tested & ~np.isfinite(estimate.coef)])
        raise ValueError(f"A Wald test requires finite estimates, and {names} has none. Use drop1() or lr_test().")
    require_independent(contrasts)
    method = f"Wald {describe_reference_distribution(covariance.df)}"
    if covariance.description:
        method += f", {covariance.description}"
    scalar_estimate = float(estimates[0]) if df == 1 else None
    if _is_degenerate(covariance, contrasts):
        covariance.warn_degenerate(f"the contrasts of {list_terms(design, is_tested)}")
        return HypothesisTest(method, nan, nan, df, scalar_estimate)
    if _is_singular(covariance, contrasts):
        raise ValueError(
            "The covariance of these contrasts is singular: there are too few clusters or rows to test them jointly."
        )
    statistic, p_value = compute_wald_test(contrasts, estimates - np.asarray(value), covariance.matrix, covariance.df)
    return HypothesisTest(method, float(statistic), float(p_value), df, scalar_estimate)


def compute_wald_test(
    contrasts: np.ndarray, differences: np.ndarray, covariance: np.ndarray, df_residual: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the statistic and p-value for `contrasts` that differ from their null values by `differences`.

    `differences`, `covariance` and `df_residual` may have a leading axis of models.
    """
    Q, R = np.linalg.qr(contrasts.T)  # orthonormal contrasts are no worse conditioned than `covariance`
    rotated = np.linalg.solve(R.T, differences.T).T
    solved = np.linalg.solve(Q.T @ covariance @ Q, rotated[..., None])[..., 0]
    return compute_scaled_test(np.vecdot(rotated, solved), len(contrasts), df_residual)


def require_independent(contrasts: np.ndarray) -> None:
    """Raise ValueError unless the rows of `contrasts` are linearly independent."""
    norms = np.linalg.norm(contrasts, axis=1, keepdims=True)
    if not norms.all() or np.linalg.matrix_rank(contrasts / norms) < len(contrasts):
        raise ValueError(
            "The contrasts must be linearly independent, but some are zero or follow from the others. Remove those."
        )


def build_contrast_matrix(design: Design, aliasing: Aliasing, hypothesis: Hypothesis) -> np.ndarray:
    """Return `hypothesis` as a matrix of estimable contrasts of the coefficients, (contrasts, coefficients)."""
    items: list[object]
    if isinstance(hypothesis, pd.DataFrame):
        items = hypothesis.to_dict("records")
    elif isinstance(hypothesis, str | Mapping | pd.Series) or not np.iterable(hypothesis):
        items = [hypothesis]
    else:
        items = list(hypothesis)
    names = [item for item in items if isinstance(item, str)]
    named_weights = [item for item in items if isinstance(item, Mapping | pd.Series)]
    if names and len(names) == len(items):
        return _build_named_contrasts(design, aliasing, names)
    if named_weights and len(named_weights) == len(items):
        contrasts = _read_named_weights(design, named_weights)
    elif any(isinstance(item, str | Mapping) for item in items):
        raise ValueError("All the contrasts must have one form: names, dicts of weights, or rows of numbers.")
    else:
        contrasts = np.atleast_2d(np.asarray(items, float))
    if contrasts.ndim != 2 or contrasts.shape[1] != design.shape[1]:
        raise ValueError(
            f"A contrast needs a weight for each of the {design.shape[1]} coefficients, got shape {contrasts.shape}."
        )
    if not np.isfinite(contrasts).all():
        raise ValueError("The weights of a contrast must be finite. Use 0 for the coefficients that it omits.")
    _require_estimable(design, aliasing, contrasts, "the contrast")
    return contrasts


def _read_named_weights(design: Design, named_weights: Sequence[NamedWeights]) -> np.ndarray:
    """Return a contrast for each of `named_weights`, with the weight 0 for the coefficients that it omits."""
    for name in {*dict(weights) for weights in named_weights} - set(design.names):
        raise ValueError(f"The model has no coefficient {name!r}.{suggest_names(name, design.names)}")
    return np.array([[weights.get(name, 0) for name in design.names] for weights in named_weights], float)


def _build_named_contrasts(design: Design, aliasing: Aliasing, names: Sequence[str]) -> np.ndarray:
    """Return a basis of the estimable contrasts within the terms or coefficients `names`."""
    columns_by_name = {name: slice(index, index + 1) for index, name in enumerate(design.names)}
    columns_by_name |= {term.label: term.columns for term in design.terms}
    is_selected, indices = np.zeros(design.shape[1], bool), np.arange(design.shape[1])
    for name in names:
        if name not in columns_by_name:
            hint = (
                suggest_names(name, columns_by_name) or f" It has {format_list(list(columns_by_name), max_items=12)}."
            )
            raise ValueError(f"The model has no term or coefficient {name!r}.{hint}")
        is_selected[columns_by_name[name]] = True
    contrasts = aliasing.build_estimable_contrasts(is_selected)
    # Each name must enter a contrast, unless its columns are zero and another name does.
    for name in names:
        columns = columns_by_name[name]
        if not contrasts[:, columns].any() and (aliasing.column_norms[columns].any() or not len(contrasts)):
            _require_estimable(design, aliasing, 1.0 * (indices[columns, None] == indices), name)
    return contrasts


def _require_estimable(design: Design, aliasing: Aliasing, contrasts: np.ndarray, subject: str) -> None:
    """Raise ValueError if the value of one of `contrasts` depends on which of the collinear columns is aliased."""
    if not (is_violated := aliasing.find_violations(contrasts)).any():
        return
    aliased_names = format_list(np.array(design.names)[is_violated])
    if not (is_confounded := aliasing.find_confounded_with(is_violated)).any():
        raise ValueError(
            f"A test requires finite estimates, and {aliased_names} has none: the column is zero in every row. "
            "Remove it from the contrast."
        )
    raise ValueError(
        f"Cannot test {subject}: it is not estimable, because the terms "
        f"{list_terms(design, is_confounded | is_violated)} are confounded (aliased: {aliased_names}). "
        "Remove one of these terms from the formula. If one is nested in another, aggregate to its levels, "
        "or remove it and use a single fit's cluster=."
    )


def _is_degenerate(covariance: Covariance, contrasts: np.ndarray) -> bool:
    """Return whether a sandwich is degenerate for one of `contrasts`, or omits too much variance of a combination."""
    if covariance.degeneracy is None:
        return False
    if covariance.compute_se_and_degeneracy(contrasts)[1].any():
        return True
    Q = np.linalg.qr(contrasts.T).Q
    omitted_root = Q.T @ covariance.degeneracy.omitted_root
    precision = np.linalg.pinv(Q.T @ covariance.estimate.covariance @ Q, hermitian=True)
    omitted_fractions = np.linalg.eigvals(precision @ omitted_root @ omitted_root.T).real
    return bool(omitted_fractions.max() > MAX_OMITTED_FRACTION)


def _is_singular(covariance: Covariance, contrasts: np.ndarray) -> bool:
    """Return whether the covariance matrix of `contrasts` is numerically singular."""
    Q = np.linalg.qr(contrasts.T).Q
    matrix = Q.T @ covariance.matrix @ Q
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix, hermitian=True, rtol=1e-13) < len(contrasts):
        return True
    if covariance.degeneracy is None:
        return False
    model_covariance = Q.T @ covariance.estimate.covariance @ Q
    return bool(np.linalg.eigvalsh(matrix - covariance.degeneracy.noise_ratio * model_covariance)[0] <= 0)
