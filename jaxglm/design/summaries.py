"""Summary statistics in a formula: computed from the data of the fit, and constant in prediction."""

import numpy as np

from jaxglm.design.call import Call, Sample, Value, pack_constants
from jaxglm.errors import DataError


def _read_sample(call: Call, x: Value, na_rm: Value) -> Sample:
    """Return the non-missing values of `x`. Infinite values are included, as in R."""
    if isinstance(x, tuple | float):
        values = call.to_vector(x)
        counts = np.ones(len(values))
    else:
        values = call.to_numbers(x)
        counts = call.row_frequencies
    is_missing = np.isnan(values)
    if not call.to_bool(na_rm, "na.rm") and counts[is_missing].any():
        call.raise_error("the argument has missing values and na.rm is FALSE; write na.rm = TRUE", DataError)
    if not (is_used := ~is_missing & (counts > 0)).any():
        call.raise_error("the argument has no non-missing values", DataError)
    return Sample(values[is_used], counts[is_used])


def _trim_sample(sample: Sample, trim: float) -> Sample:
    """Remove the fraction `trim` of the observations from each tail."""
    order = np.argsort(sample.values)
    total = sample.counts.sum()
    tail_count = np.floor(total * trim)
    cumulative = np.cumsum(sample.counts[order]).clip(tail_count, total - tail_count)
    counts = np.diff(cumulative, prepend=tail_count)
    return Sample(sample.values[order][counts > 0], counts[counts > 0])


def compute_mean(call: Call, x: Value, trim: Value = 0.0, na_rm: Value = True) -> float:
    """Evaluate R's mean(), without the fraction `trim` of each tail."""

    def compute_statistic() -> float:
        if not (isinstance(trim, float) and trim >= 0):
            call.raise_error("trim must be a number from 0 to 0.5; to skip missing values write na.rm = TRUE")
        sample = _read_sample(call, x, na_rm)
        if trim >= 0.5:
            return float(sample.compute_quantiles(0.5))
        values, counts = _trim_sample(sample, trim) if trim else sample
        # R sums in extended precision, which decides `x > mean(x)` for a value equal to the mean.
        return float(counts @ values.astype(np.longdouble) / counts.sum())

    return call.memoize_state(compute_statistic)


def compute_sd(call: Call, x: Value, na_rm: Value = True) -> float:
    """Evaluate R's sd()."""

    def compute_statistic() -> float:
        sample = _read_sample(call, x, na_rm)
        return sample.compute_mean_square(sample.compute_mean()) ** 0.5

    return call.memoize_state(compute_statistic)


def compute_median(call: Call, x: Value, na_rm: Value = True) -> float:
    """Evaluate R's median()."""
    return call.memoize_state(lambda: float(_read_sample(call, x, na_rm).compute_quantiles(0.5)))


def compute_extremum(reduction: np.ufunc, call: Call, first: Value, /, *others: Value, na_rm: Value = True) -> float:
    """Evaluate R's min() or max(): the `reduction` of all the values of all the arguments."""
    samples = (_read_sample(call, x, na_rm).values for x in (first, *others))
    return call.memoize_state(lambda: float(reduction.reduce([*map(reduction.reduce, samples)])))


def compute_quantiles(
    call: Call,
    x: Value,
    probs: Value = (0.0, 0.25, 0.5, 0.75, 1.0),
    na_rm: Value = True,
    names: Value = True,
    type: Value = 7.0,
) -> Value:
    """Evaluate R's quantile() at `probs`."""
    probabilities, quantile_type = call.to_vector(probs), call.to_integer(type, "type", 1, 9)
    call.to_bool(names, "names")  # has no effect on the values
    if ((probabilities < 0) | (probabilities > 1)).any():
        call.raise_error(f"probs must lie between 0 and 1, got {probs!r}")
    return call.memoize_state(
        lambda: pack_constants(_read_sample(call, x, na_rm).compute_quantiles(probabilities, quantile_type).tolist())
    )
