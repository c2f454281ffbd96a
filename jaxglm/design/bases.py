"""Scaling, polynomial and spline bases: fitted to the data of the model, then evaluated on any rows."""

from typing import NamedTuple

import numpy as np
lazy from scipy.interpolate import BSpline

from jaxglm.design.call import Call, Sample, Value
from jaxglm.design.limits import MAX_POLYNOMIAL_DEGREE, MAX_SPLINE_COLUMNS, check_matrix_size
from jaxglm.errors import DataError


class Polynomials(NamedTuple):
    """Orthonormal polynomials, held as the coefficients of their three-term recurrence."""

    centre: float
    shifts: list[float]
    norms: list[float]

    @classmethod
    def from_sample(cls, sample: Sample, degree: int) -> Polynomials:
        """Compute the polynomials up to `degree` that are orthonormal on `sample`, by the Stieltjes procedure."""
        centre = sample.compute_mean()
        x, counts = sample.values - centre, sample.counts
        shifts, norms = [], [np.sqrt(counts.sum())]
        previous, current = np.zeros_like(x), np.full_like(x, 1 / norms[0])
        for _ in range(degree):
            shifts.append(counts @ (x * current**2))
            following = (x - shifts[-1]) * current - norms[-1] * previous
            norms.append(np.sqrt(counts @ following**2))
            previous, current = current, following / norms[-1]
        return cls(centre, shifts, norms)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Evaluate the polynomials of degree 1 and higher at `x`, one per column."""
        x = x - self.centre
        columns = [np.zeros_like(x), np.full_like(x, 1 / self.norms[0])]
        for shift, norm, next_norm in zip(self.shifts, self.norms, self.norms[1:], strict=False):
            columns.append(((x - shift) * columns[-1] - norm * columns[-2]) / next_norm)
        return np.column_stack(columns[2:])


def compute_polynomial_contrasts(level_count: int) -> np.ndarray:
    """Return R's contr.poly(level_count)."""
    scores = np.arange(level_count, dtype=float)
    return Polynomials.from_sample(Sample(scores, np.ones(level_count)), level_count - 1)(scores)


def evaluate_b_splines(x: np.ndarray, knots: np.ndarray, degree: int, derivative: int = 0) -> np.ndarray:
    """Evaluate every B-spline on `knots`, which include the boundary knots. The outer pieces extrapolate."""
    padded = np.pad(knots, degree, mode="edge")
    return BSpline(padded, np.eye(len(padded) - degree - 1), degree)(x, derivative)


def evaluate_natural_splines(x: np.ndarray, knots: np.ndarray, intercept: bool, derivative: bool = False) -> np.ndarray:
    """Evaluate the natural cubic splines on `knots`, which are linear beyond the boundary, or their derivatives."""
    boundary, first_column = knots[[0, -1]], 0 if intercept else 1
    curvature = evaluate_b_splines(boundary, knots, 3, derivative=2)[:, first_column:]
    null_space = np.linalg.qr(curvature.T, mode="complete").Q[:, 2:]
    # As coefficients, the null space costs 4 products per element; as a matrix product, one per column.
    spline = BSpline(np.pad(knots, 3, mode="edge"), np.pad(null_space, ((first_column, 0), (0, 0))), 3)
    if derivative:
        return spline(np.clip(x, *boundary), 1)
    basis = spline(np.clip(x, *boundary))
    for knot, is_outside in zip(boundary, (x < boundary[0], x > boundary[1]), strict=True):
        basis[is_outside] += np.outer(x[is_outside] - knot, spline(knot, 1))
    return basis


def apply_scale(call: Call, x: Value, center: Value = True, scale: Value = True) -> np.ndarray:
    """Evaluate R's scale()."""

    def compute_state() -> tuple[float, float]:
        if not (isinstance(center, bool | float) and isinstance(scale, bool | float)):
            call.raise_error("center and scale must be TRUE, FALSE or a number")
        sample = call.to_sample(x)
        shift = sample.compute_mean() if center is True else float(center)
        return shift, sample.compute_mean_square(shift) ** 0.5 if scale is True else 1.0 if scale is False else scale

    shift, divisor = call.memoize_state(compute_state)
    return (call.to_numbers(x) - shift) / divisor


def apply_center(call: Call, x: Value) -> np.ndarray:
    """Evaluate patsy's center()."""
    return apply_scale(call, x, scale=False)


def apply_standardize(
    call: Call, x: Value, center: Value = True, rescale: Value = True, ddof: Value = 0.0
) -> np.ndarray:
    """Evaluate patsy's standardize(). Unlike scale(), it divides by n - `ddof`, and always centres the variance."""

    def compute_state() -> tuple[float, float]:
        sample = call.to_sample(x)
        mean, lost_df = sample.compute_mean(), call.to_integer(ddof, "ddof", 0, int(sample.counts.sum()) - 1)
        std = sample.compute_mean_square(mean, lost_df) ** 0.5
        return mean if call.to_bool(center, "center") else 0.0, std if call.to_bool(rescale, "rescale") else 1.0

    shift, divisor = call.memoize_state(compute_state)
    return (call.to_numbers(x) - shift) / divisor


def build_polynomial_basis(call: Call, x: Value, degree: Value = 1.0, *, raw: Value = False) -> np.ndarray:
    """Evaluate R's poly(): orthonormal polynomials of `x`, or its powers if `raw`."""

    def compute_state() -> Polynomials:
        sample = call.to_sample(x)
        if (distinct_count := len(np.unique(sample.values))) <= max_degree:
            call.raise_error(f"the degree must be below the number of distinct values, {distinct_count}", DataError)
        return Polynomials.from_sample(sample, max_degree)

    if isinstance(degree, np.ndarray):
        call.raise_error(
            "poly() takes one variable; for two, write poly(x, 2) * poly(z, 2), which has all their products"
        )
    max_degree = call.to_integer(degree, "degree", 1, MAX_POLYNOMIAL_DEGREE)
    if call.to_bool(raw, "raw"):
        return call.to_numbers(x)[:, None] ** np.arange(1, max_degree + 1)
    return call.memoize_state(compute_state)(call.to_numbers(x))


def _compute_knots(
    call: Call,
    x: Value,
    df: Value | None,
    interior_knots: Value | None,
    boundary_knots: Value | None,
    min_df: int,
) -> np.ndarray:
    """Return the boundary and interior knots of a spline that has `min_df` columns without interior knots."""
    values, counts = call.to_sample(x)
    boundary = (
        np.array([values.min(), values.max()]) if boundary_knots is None else np.sort(call.to_vector(boundary_knots))
    )
    if (
        len(boundary) != 2
        or not np.isfinite(boundary).all()
        or not (is_inside := values.clip(*boundary) == values).any()
    ):
        call.raise_error("Boundary.knots must be two numbers with some data between them")
    if interior_knots is None:
        total_df = min_df if df is None else call.to_integer(df, "df", min_df, MAX_SPLINE_COLUMNS)
        probabilities = np.linspace(0, 1, total_df - min_df + 2)[1:-1]
        knots = Sample(values[is_inside], counts[is_inside]).compute_quantiles(probabilities)
    elif len(knots := np.sort(call.to_vector(interior_knots))) + min_df > MAX_SPLINE_COLUMNS:
        call.raise_error(f"its knots give {len(knots) + min_df:,} columns, and the limit is {MAX_SPLINE_COLUMNS:,}")
    if boundary[0] == boundary[1] or ((knots <= boundary[0]) | (knots >= boundary[1])).any():
        call.raise_error("its knots must lie strictly inside the range of the data; lower df or set knots", DataError)
    return np.r_[boundary[0], knots, boundary[1]]


def build_b_spline_basis(
    call: Call,
    x: Value,
    df: Value | None = None,
    knots: Value | None = None,
    degree: Value = 3.0,
    intercept: Value = False,
    boundary_knots: Value | None = None,
) -> np.ndarray:
    """Evaluate R's splines::bs()."""
    spline_degree, has_intercept = call.to_integer(degree, "degree", 1, 20), call.to_bool(intercept, "intercept")
    all_knots = call.memoize_state(
        lambda: _compute_knots(call, x, df, knots, boundary_knots, spline_degree + has_intercept)
    )
    check_matrix_size(call.row_count, len(all_knots) + spline_degree - 2 + has_intercept)
    return evaluate_b_splines(call.to_numbers(x), all_knots, spline_degree)[:, 0 if has_intercept else 1 :]


def build_natural_spline_basis(
    call: Call,
    x: Value,
    df: Value | None = None,
    knots: Value | None = None,
    intercept: Value = False,
    boundary_knots: Value | None = None,
) -> np.ndarray:
    """Evaluate R's splines::ns()."""
    has_intercept = call.to_bool(intercept, "intercept")
    all_knots = call.memoize_state(lambda: _compute_knots(call, x, df, knots, boundary_knots, 1 + has_intercept))
    check_matrix_size(call.row_count, len(all_knots) - 1 + has_intercept)
    return evaluate_natural_splines(call.to_numbers(x), all_knots, has_intercept)
