"""Public functions that fit one model, or compare several fits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, get_args

import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from jaxglm.arrays import Seed
from jaxglm.design import ColumnLike, FrameLike, Observations, read_arrays, read_formula
from jaxglm.errors import check_choice, check_keywords
from jaxglm.families import Family, FamilyName, Hurdle, Link, LinkName, ZeroInflated, as_family
from jaxglm.fit import Fit, fit_model
from jaxglm.inference.covariance import CovarianceType, compute_covariance
from jaxglm.inference.hypothesis import HypothesisTest, run_lr_test
from jaxglm.model import DeviceSource, Estimate, SolverName, fetch_to_host, specify_model
from jaxglm.report.summary import build_comparison_table, build_fit_labels
from jaxglm.resampling.compare import compare_estimates
from jaxglm.runtime.settings import FloatDType, is_float32
from jaxglm.runtime.threads import limit_blas_threads

type CountFamilyName = Literal["poisson", "negative_binomial"]


def _fit_observations(observations: Observations, family: Family, solver: SolverName, dtype: FloatDType) -> Fit:
    check_choice("solver", solver, get_args(SolverName.__value__))
    return fit_model(replace(specify_model(observations, family), solver=solver, float32=is_float32(dtype)))


@check_keywords
def glm(
    formula: str,
    data: FrameLike,
    *,
    family: FamilyName | Family,
    link: LinkName | Link | None = None,
    weights: ColumnLike | None = None,
    frequencies: ColumnLike | None = None,
    offset: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
    dispersion_formula: str | None = None,
    solver: SolverName = "auto",
    dtype: FloatDType = "float64",
) -> Fit:
    """Fit a generalised linear model from an R formula.

    Parameters
    ----------
    formula : str
        An R formula, such as `"y ~ x * group + offset(log(time))"`.
    data : DataFrame or dict
        A pandas or polars frame, an Arrow table, or a dict of columns. Rows with a missing value in a variable of the
        model are dropped.
    family : str or Family
        `"poisson"`, `"quasipoisson"`, `"negative_binomial"`, `"negative_binomial1"`, `"gaussian"`, `"binomial"`,
        `"quasibinomial"`, `"gamma"`, `"inverse_gaussian"`, or an instance such as `Tweedie(power=1.5)`.
    link : {"log", "identity", "sqrt", "logit", "probit", "cloglog", "inverse", "1/mu^2"} or Link, optional
        The link function, which replaces that of `family`.
    weights : str or array_like, optional
        Prior weights, as in R: a column name, or one value per row. They add no degrees of freedom.
    frequencies : str or array_like, optional
        The number of observations that each row represents.
    offset : str or array_like, optional
        A term of the linear predictor whose coefficient is fixed at 1.
    exposure : str or array_like, optional
        A multiplier of the mean, equivalent to `offset=log(exposure)`. It requires the log link.
    dispersion_formula : str, optional
        A one-sided formula, such as `"~ group"`, for log theta, for the NB1 log phi, or for the last parameter of a
        `Density`.
    solver : {"auto", "irls", "lbfgs"}, default "auto"
        Iteratively reweighted least squares, or matrix-free L-BFGS. `"auto"` selects L-BFGS above 3,000 columns.
    dtype : {"float64", "float32"}, default "float64"
        The precision of the solver. `"float32"` is faster on accelerators and less accurate. A TPU always uses it.

    Returns
    -------
    Fit
        The fitted model.

    Raises
    ------
    FormulaError
        If a formula has invalid syntax, names a column that `data` lacks, or uses an unsupported operator or function.
    DataError
        If the data are invalid for the model, such as a negative count or an infinite predictor.
    ValueError
        If `family`, `link`, `solver` or `dtype` is unknown.

    Warns
    -----
    GLMWarning
        If the data are suspicious or separated, the maximum lies on a boundary, or the solver does not converge.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("Days ~ Sex + Age + Eth + Lrn", jg.datasets.load("quine"), family="negative_binomial")
    >>> round(fit.theta, 4)
    1.2749
    """
    family = as_family(family, link, dispersion_formula is not None)
    observations = read_formula(
        formula,
        data,
        weights=weights,
        frequencies=frequencies,
        offset=offset,
        exposure=exposure,
        parts=list(family.predictor_links),
        last_formula=dispersion_formula,
    )
    return _fit_observations(observations, family, solver, dtype)


@check_keywords
def zeroinfl(
    formula: str,
    data: FrameLike,
    *,
    family: CountFamilyName | Family,
    weights: ColumnLike | None = None,
    frequencies: ColumnLike | None = None,
    offset: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
) -> Fit:
    """Fit a zero-inflated count model, whose zero part is the log odds of an excess zero.

    Parameters
    ----------
    formula : str
        `"y ~ count terms | zero terms"`. Without `|`, both parts have the same terms. An `offset()` term applies to
        the part that contains it.
    data : DataFrame or dict
        The data, as in `glm`.
    family : {"poisson", "negative_binomial"} or Family
        The distribution of the count part.
    weights, frequencies : str or array_like, optional
        Prior weights and observation counts, as in `glm`.
    offset, exposure : str or array_like, optional
        As in `glm`, for the count part only.

    Returns
    -------
    Fit
        The fitted model, whose coefficient names start with `count_` or `zero_`.

    Raises
    ------
    FormulaError
        If `formula` is invalid, as in `glm`.
    DataError
        If the data are invalid for the model, such as a response without zeros.
    ValueError
        If `family` is not a supported count family.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.zeroinfl("Days ~ Eth | 1", jg.datasets.load("quine"), family="poisson")
    >>> fit.coef.round(2).to_dict()
    {'count_(Intercept)': 3.07, 'count_EthN': -0.46, 'zero_(Intercept)': -2.72}
    """
    family = ZeroInflated(as_family(family))
    return glm(formula, data, family=family, weights=weights, frequencies=frequencies, offset=offset, exposure=exposure)


@check_keywords
def hurdle(
    formula: str,
    data: FrameLike,
    *,
    family: CountFamilyName | Family,
    weights: ColumnLike | None = None,
    frequencies: ColumnLike | None = None,
    offset: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
) -> Fit:
    """Fit a hurdle count model, whose zero part is the log odds of a positive count.

    Parameters
    ----------
    formula : str
        `"y ~ count terms | zero terms"`. Without `|`, both parts have the same terms. An `offset()` term applies to
        the part that contains it.
    data : DataFrame or dict
        The data, as in `glm`.
    family : {"poisson", "negative_binomial"} or Family
        The distribution of the count part.
    weights, frequencies : str or array_like, optional
        Prior weights and observation counts, as in `glm`.
    offset, exposure : str or array_like, optional
        As in `glm`, for the count part only.

    Returns
    -------
    Fit
        The fitted model, whose coefficient names start with `count_` or `zero_`.

    Raises
    ------
    FormulaError
        If `formula` is invalid, as in `glm`.
    DataError
        If the data are invalid for the model, such as a response without zeros.
    ValueError
        If `family` is not a supported count family.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.hurdle("Days ~ Eth | 1", jg.datasets.load("quine"), family="poisson")
    >>> fit.coef.round(2).to_dict()
    {'count_(Intercept)': 3.07, 'count_EthN': -0.46, 'zero_(Intercept)': 2.72}
    """
    family = Hurdle(as_family(family))
    return glm(formula, data, family=family, weights=weights, frequencies=frequencies, offset=offset, exposure=exposure)


@check_keywords
def glm_fit(
    X: FrameLike | ArrayLike | sparse.sparray | sparse.spmatrix,
    y: ArrayLike,
    *,
    family: FamilyName | Family,
    link: LinkName | Link | None = None,
    weights: ColumnLike | None = None,
    frequencies: ColumnLike | None = None,
    offset: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
    solver: SolverName = "auto",
    dtype: FloatDType = "float64",
) -> Fit:
    """Fit a generalised linear model from a design matrix and a response.

    Parameters
    ----------
    X : array_like, sparse matrix or DataFrame, shape (n, p)
        The design matrix, to which no intercept is added. A large `X` is not copied, and must not be modified while
        the fit is in use.
    y : array_like, shape (n,) or (n, 2)
        The response. Two columns are the successes and failures of a binomial family.
    family : str or Family
        The family, as in `glm`.
    link : str or Link, optional
        The link function, as in `glm`.
    weights, frequencies, offset, exposure : array_like, optional
        One value per row, as in `glm`.
    solver : {"auto", "irls", "lbfgs"}, default "auto"
        The solver, as in `glm`.
    dtype : {"float64", "float32"}, default "float64"
        The precision of the solver, as in `glm`.

    Returns
    -------
    Fit
        The fitted model.

    Raises
    ------
    DataError
        If the row counts differ, or the data are invalid for the model.
    ValueError
        If `family`, `link`, `solver` or `dtype` is unknown.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.glm_fit([[1, 0], [1, 0], [1, 1]], [1, 3, 6], family="poisson").fitted.round(6).tolist()
    [2.0, 2.0, 6.0]
    """
    family = as_family(family, link)
    row_options = {"weights": weights, "frequencies": frequencies, "offset": offset, "exposure": exposure}
    shape = getattr(X, "shape", ())
    with limit_blas_threads(*shape if len(shape) == 2 else (0, 0)):
        host_options = {name: fetch_to_host(values) for name, values in row_options.items()}
        observations = read_arrays(DeviceSource.wrap_array(X), fetch_to_host(y), **host_options)
    return _fit_observations(observations, family, solver, dtype)


def _get_estimates(fits: Sequence[Fit]) -> list[Estimate]:
    """Return the estimate of each of `fits`, or raise TypeError unless they are one or more `Fit` objects."""
    if not fits or not all(isinstance(fit, Fit) for fit in fits):
        type_names = ", ".join(type(fit).__name__ for fit in fits) or "no arguments"
        raise TypeError(f"Each positional argument must be a Fit, got {type_names}; unpack a list with *fits.")
    return [fit._estimate for fit in fits]


@check_keywords
def compare(
    *fits: Fit, cv: Literal["loo"] | int | None = None, seed: Seed = None, names: Sequence[str] | None = None
) -> pd.DataFrame:
    """Compare fits of the same data by information criteria and, optionally, by cross-validation.

    Parameters
    ----------
    *fits : Fit
        Fits with the same rows, response, weights and frequencies.
    cv : "loo" or int, optional
        Leave-one-out cross-validation, or the number of random folds. All fits use the same folds.
    seed : int or numpy.random.Generator, optional
        The random seed of the fold assignment.
    names : sequence of str, optional
        A unique label for each fit. The default is the family, the formula or both, whichever distinguishes the fits.

    Returns
    -------
    pandas.DataFrame
        One row per fit, with the columns `parameters`, `aic`, `bic` and, if it is comparable, `deviance`.

        With `cv`, the table adds the held-out scores, and is sorted from the best fit to the worst. The criterion is
        the log score or, if any fit has no likelihood, the MSE, which is weighted if the fits have weights. The MSE
        also breaks ties. The last two columns are the difference from the best fit in that criterion, and its paired
        standard error.

    Raises
    ------
    TypeError
        If `fits` is empty, or has an item that is not a `Fit`.
    DataError
        If the fits differ in their rows, response, weights or frequencies.
    ValueError
        If `cv` or `names` is invalid.

    Examples
    --------
    >>> import jaxglm as jg
    >>> quine = jg.datasets.load("quine")
    >>> small = jg.glm("Days ~ Eth", quine, family="poisson")
    >>> large = jg.glm("Days ~ Eth + Age", quine, family="poisson")
    >>> jg.compare(small, large)["aic"].round().to_dict()
    {'Days ~ Eth': 2484.0, 'Days ~ Eth + Age': 2347.0}
    """
    estimates = _get_estimates(fits)
    return compare_estimates(estimates, build_fit_labels(estimates, names), cv, seed)


def lr_test(small: Fit, large: Fit) -> HypothesisTest:
    """Run the likelihood-ratio test of two nested models.

    Parameters
    ----------
    small : Fit
        The fit under the null hypothesis.
    large : Fit
        A fit of the same data, whose model contains that of `small`.

    Returns
    -------
    HypothesisTest
        An F test if the dispersion is estimated, and otherwise a chi-squared test. If `small` lies on the boundary of
        the parameter space of `large`, as Poisson does for the negative binomial, the p-value is that of an equal
        mixture of two chi-squared distributions.

    Raises
    ------
    TypeError
        If `small` or `large` is not a `Fit`.
    DataError
        If the fits differ in their rows, response, weights or frequencies.
    ValueError
        If the models are identical or not nested, or either fit did not converge.

    Examples
    --------
    >>> import jaxglm as jg
    >>> quine = jg.datasets.load("quine")
    >>> small = jg.glm("Days ~ Eth", quine, family="poisson")
    >>> large = jg.glm("Days ~ Eth + Age", quine, family="poisson")
    >>> test = jg.lr_test(small, large)
    >>> round(test.statistic, 1), test.df
    (143.1, 3)
    """
    small_estimate, large_estimate = _get_estimates([small, large])
    with limit_blas_threads(*large_estimate.matrix.shape, uses_thread_pool=False):
        return run_lr_test(small_estimate, large_estimate)


@check_keywords
def table(
    *fits: Fit,
    exponentiate: bool = False,
    type: CovarianceType | None = None,
    cluster: ColumnLike | None = None,
    names: Sequence[str] | None = None,
) -> pd.DataFrame:
    """Format several fits as a regression table.

    Parameters
    ----------
    *fits : Fit
        The fits, one per column.
    exponentiate : bool, default False
        Whether to show exponentiated estimates with 95% Wald intervals, instead of estimates with standard errors.
    type : {"expected", "observed", "HC0", "HC1", "HC2", "HC3"}, optional
        The covariance estimator, as in `Fit.vcov`.
    cluster : str or array_like, optional
        The clusters of a cluster-robust covariance, as in `Fit.vcov`.
    names : sequence of str, optional
        A unique label for each fit. The default is the family, the formula or both, whichever distinguishes the fits.

    Returns
    -------
    pandas.DataFrame
        A table of strings: one row per coefficient, with significance stars, followed by the fit statistics.

    Raises
    ------
    TypeError
        If `fits` is empty, or has an item that is not a `Fit`.
    ValueError
        If `names` is invalid, or `Fit.vcov` rejects `type` or `cluster`.

    Examples
    --------
    >>> import jaxglm as jg
    >>> quine = jg.datasets.load("quine")
    >>> small = jg.glm("Days ~ Eth", quine, family="poisson")
    >>> large = jg.glm("Days ~ Eth + Age", quine, family="poisson")
    >>> jg.table(small, large).loc["EthN"].tolist()
    ['-0.556*** (0.0418)', '-0.532*** (0.0419)']
    """
    estimates = _get_estimates(fits)
    covariances = [compute_covariance(estimate, type, cluster) for estimate in estimates]
    return build_comparison_table(covariances, build_fit_labels(estimates, names), exponentiate)
