"""`Fit`, the public result of one model. Its methods delegate to `inference`, `report` and `resampling`."""

from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from typing import Concatenate, Literal, override

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxglm.arrays import Seed
from jaxglm.design import ColumnLike, FrameLike
from jaxglm.errors import check_keywords, emit_warning
from jaxglm.families import Family
from jaxglm.inference import anova, diagnostics, distribution, margins, predict, profile, wald, zeros
from jaxglm.inference.covariance import Covariance, CovarianceType, compute_covariance
from jaxglm.inference.diagnostics import ResidualType
from jaxglm.inference.dispersion import Alternative, DispersionMethod, run_dispersion_test
from jaxglm.inference.hypothesis import HypothesisTest
from jaxglm.inference.predict import IntervalType, PredictionType
from jaxglm.inference.prediction_rows import build_prediction_rows
from jaxglm.inference.profile import IntervalMethod
from jaxglm.inference.wald import Hypothesis
from jaxglm.model import Estimate, ExecutionPlan, Model, estimate_model
from jaxglm.model.dispersion import get_reported_dispersions
from jaxglm.model.fit_warnings import collect_warnings
from jaxglm.report import plots, summary
from jaxglm.report.figure_types import Axes, Figure
from jaxglm.report.text import Report, Reportable
from jaxglm.resampling.bootstrap import Bootstrap, run_bootstrap
from jaxglm.resampling.crossval import CrossValidation, run_k_fold, run_leave_one_out
from jaxglm.resampling.meanvar import MeanVariance, compute_fitted_mean_variance
from jaxglm.resampling.schemes import BootstrapKind, build_scheme
from jaxglm.runtime.threads import limit_blas_threads


def fit_model(model: Model) -> Fit:
    """Fit `model`, and emit the warnings that apply to the estimate."""
    estimate = estimate_model(model)
    for message, category in collect_warnings(estimate):
        emit_warning(message, category)
    return Fit(estimate)


def _apply_blas_limit[**Parameters, Result](
    method: Callable[Concatenate[Fit, Parameters], Result],
) -> Callable[Concatenate[Fit, Parameters], Result]:
    """Wrap a `method` that reads every row, so that idle BLAS threads do not compete with the host thread pool."""

    @wraps(method)
    def call_limited(fit: Fit, /, *arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        with limit_blas_threads(*fit._estimate.matrix.shape, uses_thread_pool=False):
            return method(fit, *arguments, **options)

    return call_limited


def _get_ratio_label(family: Family) -> str | None:
    """Return the name of an exponentiated coefficient of `family`, or None if it is not a ratio."""
    if len(family.predictor_links) > 1:
        return "Ratio" if all(link.name in ("log", "logit") for link in family.predictor_links.values()) else None
    log_link_label = "Rate ratio" if family.is_count else "Risk ratio" if family.is_binomial else "Ratio of means"
    return {"log": log_link_label, "logit": "Odds ratio"}.get(family.link.name)


class Fit(Reportable):
    """A fitted model, as returned by `glm`, `glm_fit`, `zeroinfl` and `hurdle`.

    Each Series and DataFrame that a fit returns is a copy, so modifying it does not affect the fit. With
    `frequencies`, a per-row value is that of one observation of the row.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
    >>> fit.coef.round(3).to_dict()
    {'(Intercept)': 3.056, 'EthN': -0.556}
    >>> fit.status, fit.nobs
    ('ok', 146)
    """

    def __init__(self, estimate: Estimate) -> None:
        self._estimate = estimate

    @override
    def _build_report(self) -> Report:
        return summary.build_brief_report(self._default_covariance)

    @cached_property
    def _default_covariance(self) -> Covariance:
        return compute_covariance(self._estimate)

    def _select_covariance(self, type: CovarianceType | None, cluster: ColumnLike | None) -> Covariance:
        if type is None and cluster is None:
            return self._default_covariance
        return compute_covariance(self._estimate, type, cluster)

    @property
    def _coefficient_index(self) -> pd.Index:
        return pd.Index(self._estimate.model.observations.design.names)

    def _build_coefficient_series(self, values: np.ndarray, name: str) -> pd.Series:
        return pd.Series(values, self._coefficient_index, name=name, copy=True)

    def _build_row_series(self, values: np.ndarray, name: str) -> pd.Series:
        return pd.Series(values, self._estimate.model.observations.labels.copy(), name=name, copy=True)

    # Attributes

    @property
    def formula(self) -> str | None:
        """The `formula` argument, or None for a fit from arrays."""
        return self._estimate.model.observations.formula

    @property
    def family(self) -> Family:
        """The family as specified, with its link."""
        return self._estimate.model.family

    @property
    def coef(self) -> pd.Series:
        """The coefficients: NaN if aliased, and infinite if separated."""
        return self._build_coefficient_series(self._estimate.coef, "coef")

    @property
    def se(self) -> pd.Series:
        """The standard errors of `coef`, from the default covariance."""
        return self._build_coefficient_series(self._default_covariance.se, "se")

    @property
    def statistic(self) -> pd.Series:
        """The Wald statistics `coef / se`: t if the dispersion is estimated, and otherwise z."""
        return self._build_coefficient_series(self._default_covariance.statistic, "statistic")

    @property
    def p_value(self) -> pd.Series:
        """The two-sided p-values of `statistic`."""
        return self._build_coefficient_series(self._default_covariance.p_value, "p_value")

    @property
    @_apply_blas_limit
    def fitted(self) -> pd.Series:
        """The fitted mean of each row."""
        return self._build_row_series(self._estimate.row_values.mean, "fitted")

    @property
    @_apply_blas_limit
    def hat(self) -> pd.Series:
        """The leverage of each row: the diagonal of the hat matrix."""
        return self._build_row_series(diagnostics.compute_leverage(self._estimate), "hat")

    @property
    @_apply_blas_limit
    def cooks(self) -> pd.Series:
        """The Cook's distance of each row: NaN if its leverage is 1."""
        return self._build_row_series(diagnostics.compute_cooks_distance(self._estimate), "cooks")

    @property
    def deviance(self) -> float:
        """The residual deviance, or -2 log-likelihood for a family that has no saturated model."""
        return self._estimate.deviance

    @property
    def null_deviance(self) -> float:
        """The deviance of the model with only the offset and any intercept, at this fit's theta."""
        return self._estimate.null_deviance

    @property
    def pearson_chi2(self) -> float:
        """The sum of squared Pearson residuals."""
        return self._estimate.pearson_chi2

    @property
    def dispersion(self) -> float:
        """The dispersion: `pearson_chi2 / df_residual` if estimated, the parameter of a `Density`, or otherwise 1."""
        estimate = self._estimate
        return float(get_reported_dispersions(estimate.model, estimate.coef[None], np.array([estimate.dispersion]))[0])

    @property
    def df_residual(self) -> int:
        """The residual degrees of freedom: `nobs` minus the number of coefficients that are not aliased."""
        return self._estimate.df_residual

    @property
    def df_null(self) -> int:
        """The degrees of freedom of `null_deviance`."""
        return self._estimate.df_null

    @property
    def nobs(self) -> int:
        """The number of observations: the sum of the frequencies of the rows with nonzero weight."""
        return self._estimate.model.nobs

    @property
    def loglik(self) -> float:
        """The log-likelihood, as R computes it: NaN for the quasi-likelihood and Tweedie families."""
        return self._estimate.loglik

    @property
    def aic(self) -> float:
        """The Akaike information criterion, in which an estimated theta or dispersion counts as a parameter."""
        return self._estimate.aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion."""
        return self._estimate.bic

    @property
    def theta(self) -> float:
        """The negative binomial theta: inf without overdispersion, and NaN for other families."""
        return self._estimate.theta

    @property
    def theta_se(self) -> float:
        """The standard error of an estimated, finite `theta`."""
        return self._estimate.theta_se

    @property
    def phi(self) -> float:
        """The NB1 phi: 0 without overdispersion, and NaN for other families."""
        return self._estimate.phi

    @property
    def phi_se(self) -> float:
        """The standard error of an estimated, positive `phi`."""
        return self._estimate.phi_se

    @property
    def n_iter(self) -> int:
        """The number of passes that the solver made over the data."""
        return self._estimate.n_iter

    @property
    def converged(self) -> bool:
        """Whether the solver reached the maximum of the likelihood, or its supremum under separation."""
        return self._estimate.converged

    @property
    def status(self) -> str:
        """The termination status: `"ok"`, `"separation"`, `"boundary"`, `"not_converged"` or `"stalled"`."""
        return self._estimate.status.name.lower()

    @property
    def plan(self) -> ExecutionPlan:
        """The executor, device, precision, block size and Hessian policy that computed this fit."""
        plan = self._estimate.solution.plan
        assert plan is not None
        return plan

    # Reports and intervals

    @check_keywords
    @_apply_blas_limit
    def summary(self, *, type: CovarianceType | None = None, cluster: ColumnLike | None = None) -> Report:
        """Build the report of R's `summary`, followed by notices about the fit.

        Parameters
        ----------
        type : {"expected", "observed", "HC0", "HC1", "HC2", "HC3"}, optional
            The covariance estimator, as in `vcov`.
        cluster : str or array_like, optional
            The clusters of a cluster-robust covariance, as in `vcov`.

        Returns
        -------
        Report
            A `str` that a notebook displays as HTML.

        Raises
        ------
        ValueError
            If `vcov` rejects `type` or `cluster`.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> "robust (HC3) standard errors" in fit.summary(type="HC3")
        True
        """
        return summary.build_summary(self._select_covariance(type, cluster))

    @check_keywords
    @_apply_blas_limit
    def tidy(
        self,
        *,
        exponentiate: bool = False,
        level: float = 0.95,
        method: IntervalMethod = "wald",
        type: CovarianceType | None = None,
        cluster: ColumnLike | None = None,
    ) -> pd.DataFrame:
        """Tabulate the coefficients with their Wald tests and confidence intervals.

        Parameters
        ----------
        exponentiate : bool, default False
            Whether to exponentiate `estimate`, `lower` and `upper`. As in R's broom, `se` stays on the link scale.
        level : float, default 0.95
            The confidence level.
        method : {"wald", "profile"}, default "wald"
            The interval method, as in `confint`.
        type : {"expected", "observed", "HC0", "HC1", "HC2", "HC3"}, optional
            The covariance estimator, as in `vcov`.
        cluster : str or array_like, optional
            The clusters of a cluster-robust covariance, as in `vcov`.

        Returns
        -------
        pandas.DataFrame
            One row per coefficient, with the columns `estimate`, `se`, `statistic`, `p_value`, `lower` and `upper`.

        Raises
        ------
        ValueError
            If `confint` rejects `level`, `method`, `type` or `cluster`.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="negative_binomial")
        >>> fit.tidy(exponentiate=True).loc["EthN", ["estimate", "lower", "upper"]].round(2).tolist()
        [0.57, 0.42, 0.78]
        """
        covariance = self._select_covariance(type, cluster)
        limits = profile.compute_confidence_limits(covariance, method, level, use_t=True)
        return summary.build_tidy_frame(covariance, limits, exponentiate)

    @check_keywords
    @_apply_blas_limit
    def vcov(self, type: CovarianceType | None = None, *, cluster: ColumnLike | None = None) -> pd.DataFrame:
        """Compute the covariance matrix of the coefficients.

        Parameters
        ----------
        type : {"expected", "observed", "HC0", "HC1", "HC2", "HC3"}, optional
            The inverse of the expected or the observed information, or a sandwich estimator. The default is
            `"expected"`, or `"observed"` for a family that has no expected information, or `"HC0"` with `cluster`.
        cluster : str or array_like, optional
            The clusters of a cluster-robust sandwich: a column name, or a label for each row of the input data.

        Returns
        -------
        pandas.DataFrame
            A symmetric matrix indexed by coefficient, with NaN for each coefficient that has no standard error.

        Raises
        ------
        ValueError
            If `type` is unknown or undefined for the family, or is neither `"HC0"` nor `"HC1"` with `cluster`.
        DataError
            If `cluster` has a missing value or only one cluster, or a row has leverage 1 under `"HC2"` or `"HC3"`.
        NoCovarianceError
            If the fit is matrix-free, and has too many columns or collinear ones.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> [round(float(fit.vcov(type).loc["EthN", "EthN"]) ** 0.5, 3) for type in ("expected", "HC0")]
        [0.042, 0.161]
        """
        matrix = self._select_covariance(type, cluster).compute_coefficient_covariance()
        return pd.DataFrame(matrix, self._coefficient_index, self._coefficient_index)

    @check_keywords
    @_apply_blas_limit
    def confint(
        self,
        level: float = 0.95,
        *,
        method: IntervalMethod = "profile",
        use_t: bool = True,
        type: CovarianceType | None = None,
        cluster: ColumnLike | None = None,
    ) -> pd.DataFrame:
        """Compute confidence intervals for the coefficients.

        Parameters
        ----------
        level : float, default 0.95
            The confidence level.
        method : {"profile", "wald"}, default "profile"
            Profile-likelihood or Wald intervals. The profile interval of a separated coefficient is one-sided.
        use_t : bool, default True
            Whether to use the t quantile if the dispersion is estimated, which is consistent with `p_value`. False
            uses the normal quantile, as R does.
        type : {"expected", "observed", "HC0", "HC1", "HC2", "HC3"}, optional
            The covariance estimator, as in `vcov`.
        cluster : str or array_like, optional
            The clusters of a cluster-robust covariance, as in `vcov`.

        Returns
        -------
        pandas.DataFrame
            One row per coefficient, with the columns `lower` and `upper`.

        Raises
        ------
        ValueError
            If `level` is not in (0, 1), `method` is unknown, `vcov` rejects `type` or `cluster`, or they select a
            covariance other than the default with `method="profile"`.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> fit.confint(method="wald").loc["EthN"].round(2).tolist()
        [-0.64, -0.47]
        """
        limits = profile.compute_confidence_limits(self._select_covariance(type, cluster), method, level, use_t)
        return pd.DataFrame(limits, self._coefficient_index, ["lower", "upper"])

    @check_keywords
    def confint_theta(self, level: float = 0.95) -> pd.Series:
        """Compute the profile-likelihood interval of the negative binomial theta.

        Parameters
        ----------
        level : float, default 0.95
            The confidence level.

        Returns
        -------
        pandas.Series
            The limits `lower` and `upper`. The upper limit is inf if the Poisson model is not rejected.

        Raises
        ------
        ValueError
            If the family does not estimate theta, or `level` is not in (0, 1).

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="negative_binomial")
        >>> fit.confint_theta().round(2).tolist()
        [0.9, 1.47]
        """
        return self._compute_shape_interval("theta", level)

    @check_keywords
    def confint_phi(self, level: float = 0.95) -> pd.Series:
        """Compute the profile-likelihood interval of the NB1 phi.

        Parameters
        ----------
        level : float, default 0.95
            The confidence level.

        Returns
        -------
        pandas.Series
            The limits `lower` and `upper`. The lower limit is 0 if the Poisson model is not rejected.

        Raises
        ------
        ValueError
            If the family does not estimate phi, or `level` is not in (0, 1).

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="negative_binomial1")
        >>> fit.confint_phi().round(1).tolist()
        [10.4, 18.5]
        """
        return self._compute_shape_interval("phi", level)

    def _compute_shape_interval(self, name: Literal["theta", "phi"], level: float) -> pd.Series:
        if not self.family.estimates_shape or self.family.shape_name != name:
            raise ValueError(f"family={self.family!r} does not estimate {name}, so confint_{name}() is undefined.")
        limits = self.family.convert_shape(name, np.array(profile.compute_shape_limits(self._estimate, level)))
        # The solver's shape is 1 / theta, which reverses the order of the limits.
        return pd.Series(limits[::-1] if name == "theta" else limits, ["lower", "upper"], name=name)

    # Diagnostics

    @check_keywords
    @_apply_blas_limit
    def residuals(self, type: ResidualType | None = None, *, seed: Seed = None) -> pd.Series:
        """Compute the residuals, as R defines them.

        Parameters
        ----------
        type : {"deviance", "pearson", "working", "response", "quantile"}, optional
            The residual type. `"quantile"` is Dunn and Smyth's randomised quantile residual. The default is the first
            of `"deviance"`, `"pearson"` and `"response"` that the family defines.
        seed : int or numpy.random.Generator, optional
            The random seed of the quantile residuals.

        Returns
        -------
        pandas.Series
            The residual of each row.

        Raises
        ------
        ValueError
            If `type` is unknown or undefined for the family, or is `"quantile"` and the dispersion is not positive.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> fit.residuals("response").head(3).round(2).tolist()
        [-19.23, -10.23, -7.23]
        """
        return self._build_row_series(diagnostics.compute_residuals(self._estimate, type, seed), "residual")

    def vif(self) -> pd.DataFrame:
        """Compute Fox and Monette's generalised variance inflation factors.

        Returns
        -------
        pandas.DataFrame
            One row per term, with the columns `gvif`, `df` and `se_inflation`, which is `gvif ** (1 / (2 * df))`.

        Raises
        ------
        ValueError
            If a coefficient is aliased or separated, or the maximum lies on a boundary.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Age + Eth", jg.datasets.load("quine"), family="poisson")
        >>> fit.vif()["gvif"].round(2).to_dict()
        {'Age': 1.0, 'Eth': 1.0}
        """
        return diagnostics.compute_variance_inflation(self._estimate)

    # Prediction

    @check_keywords
    @_apply_blas_limit
    def predict(
        self,
        new: FrameLike | ArrayLike | None = None,
        *,
        type: PredictionType | str = "response",  # a `Density` defines the names of its predictors
        se: bool = False,
        interval: IntervalType | None = None,
        level: float = 0.95,
        offset: ColumnLike | None = None,
        exposure: ColumnLike | None = None,
        vcov_type: CovarianceType | None = None,
        cluster: ColumnLike | None = None,
    ) -> pd.Series | pd.DataFrame:
        """Predict the fitted rows or new rows.

        Parameters
        ----------
        new : DataFrame, dict or array_like, optional
            New data with the columns of the formula, or a design matrix for a fit from arrays. The default is the
            fitted rows.
        type : {"response", "link", "mode"} or str, default "response"
            The mean, the linear predictor, or the most probable response. A model with several linear predictors also
            accepts their names, such as `"count"` and `"zero"`, and its `"link"` is the first of them.
        se : bool, default False
            Whether to include delta-method standard errors.
        interval : {"confidence", "prediction"}, optional
            An interval for the quantity that `type` selects, or for a new response. A prediction interval includes
            the uncertainty of the estimated mean.
        level : float, default 0.95
            The confidence level.
        offset, exposure : str or array_like, optional
            The offset and exposure of the rows of `new`. Each is required if the fit received it as an array.
        vcov_type : {"expected", "observed", "HC0", "HC1", "HC2", "HC3"}, optional
            The covariance estimator, as `type` in `vcov`.
        cluster : str or array_like, optional
            The clusters of the fitted rows, as in `vcov`.

        Returns
        -------
        pandas.Series or pandas.DataFrame
            A Series of predictions. With `se` or `interval`, a DataFrame with the column `fit`, and `se` or `lower`
            and `upper` as requested.

        Raises
        ------
        ValueError
            If an option is invalid, `se` or `interval` is undefined for `type`, or `offset` or `exposure` is required
            but omitted, or is passed without `new`.
        DataError
            If `new` lacks a column of the formula, or has a factor level that the fitted rows lack.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> fit.predict({"Eth": ["A", "N"]}).round(2).tolist()
        [21.23, 12.18]
        >>> fit.predict({"Eth": ["A"]}, interval="confidence").round(1)
            fit  lower  upper
        0  21.2   20.2   22.3
        """
        rows = build_prediction_rows(self._estimate, new, offset, exposure)
        return predict.compute_predictions(rows, type, se, interval, level, self._select_covariance(vcov_type, cluster))

    @check_keywords
    @_apply_blas_limit
    def probabilities(
        self,
        new: FrameLike | ArrayLike | None = None,
        counts: ArrayLike | None = None,
        *,
        offset: ColumnLike | None = None,
        exposure: ColumnLike | None = None,
    ) -> pd.DataFrame:
        """Compute the probability P(Y = k) for each row and each count k.

        Parameters
        ----------
        new : DataFrame, dict or array_like, optional
            New data with the columns of the formula, or a design matrix for a fit from arrays. The default is the
            fitted rows.
        counts : array_like of int, optional
            The values of k, which are numbers of successes for a binomial fit. The default is 0 to the largest
            observed count, or to the largest number of trials.
        offset, exposure : str or array_like, optional
            The offset and exposure of the rows of `new`. Each is required if the fit received it as an array.

        Returns
        -------
        pandas.DataFrame
            One row per predicted row, and one column per count.

        Raises
        ------
        ValueError
            If the family has no discrete likelihood, `counts` or the trial counts are not non-negative integers, the
            result exceeds the size limit, or `predict` rejects `new`, `offset` or `exposure`.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> fit.probabilities({"Eth": ["N"]}, [10, 20]).loc[0].round(3).to_dict()
        {10: 0.102, 20: 0.011}
        """
        return distribution.compute_probabilities(build_prediction_rows(self._estimate, new, offset, exposure), counts)

    @check_keywords
    def simulate(self, n: int = 1, *, seed: Seed = None) -> pd.DataFrame:
        """Draw responses from the fitted distribution.

        Parameters
        ----------
        n : int, default 1
            The number of samples.
        seed : int or numpy.random.Generator, optional
            The random seed.

        Returns
        -------
        pandas.DataFrame
            One row per observation, and one column per sample. Each fitted row is repeated by its frequency.

        Raises
        ------
        ValueError
            If `n` is not a positive integer, or the result exceeds the size limit.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> fit.simulate(3, seed=0).shape
        (146, 3)
        """
        return distribution.simulate_responses(self._estimate, n, seed)

    @check_keywords
    @_apply_blas_limit
    def marginal_effects(
        self,
        predictors: str | Sequence[str] | None = None,
        *,
        level: float = 0.95,
        type: CovarianceType | None = None,
        cluster: ColumnLike | None = None,
    ) -> pd.DataFrame:
        """Compute average marginal effects on the mean.

        The effect of a numeric column is the average derivative, and that of a factor is the average contrast of each
        level with the first. Every term that uses the column is re-evaluated, and each row keeps its exposure.

        Parameters
        ----------
        predictors : str or sequence of str, optional
            The column names. The default is every predictor.
        level : float, default 0.95
            The confidence level.
        type : {"expected", "observed", "HC0", "HC1", "HC2", "HC3"}, optional
            The covariance estimator, as in `vcov`.
        cluster : str or array_like, optional
            The clusters of a cluster-robust covariance, as in `vcov`.

        Returns
        -------
        pandas.DataFrame
            One row per predictor and contrast, with the columns of `tidy`.

        Raises
        ------
        ValueError
            If the model has no predictor, a name in `predictors` is unknown, or another option is invalid.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> fit.marginal_effects()["estimate"].round(2).to_dict()
        {('Eth', 'N - A'): -9.05}
        """
        return margins.compute_marginal_effects(self._select_covariance(type, cluster), predictors, level)

    # Hypothesis tests

    @check_keywords
    @_apply_blas_limit
    def anova(self, *, refit_theta: bool = True) -> pd.DataFrame:
        """Compute the sequential analysis of deviance, which adds the terms in the order of the formula.

        Parameters
        ----------
        refit_theta : bool, default True
            Whether to re-estimate theta in each submodel. False fixes it at this fit's estimate, as R does.

        Returns
        -------
        pandas.DataFrame
            One row per term, with the columns `df`, `deviance`, `residual_deviance`, `statistic` and `p_value`. The
            tests are F tests if the dispersion is estimated, and otherwise chi-squared tests.

        Raises
        ------
        ValueError
            If the fit did not converge.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Age + Eth", jg.datasets.load("quine"), family="poisson")
        >>> fit.anova()["deviance"].round(1).to_dict()
        {'Age': 159.0, 'Eth': 165.7}
        """
        return anova.compute_anova(self._estimate, refit_theta)

    @check_keywords
    @_apply_blas_limit
    def drop1(self, *, refit_theta: bool = True) -> pd.DataFrame:
        """Test the deletion of each term that no interaction contains.

        Parameters
        ----------
        refit_theta : bool, default True
            Whether to re-estimate theta in each submodel. False fixes it at this fit's estimate, as R does.

        Returns
        -------
        pandas.DataFrame
            One row per deleted term, with the columns of `anova`.

        Raises
        ------
        ValueError
            If the fit did not converge.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Age + Eth", jg.datasets.load("quine"), family="poisson")
        >>> fit.drop1()["deviance"].round(1).to_dict()
        {'Age': 143.1, 'Eth': 165.7}
        """
        return anova.compute_drop1(self._estimate, refit_theta)

    @check_keywords
    @_apply_blas_limit
    def wald_test(
        self,
        contrast: Hypothesis,
        *,
        value: ArrayLike = 0,
        type: CovarianceType | None = None,
        cluster: ColumnLike | None = None,
    ) -> HypothesisTest:
        """Test jointly that terms, coefficients or linear contrasts equal `value`.

        Parameters
        ----------
        contrast : str, dict, list or array_like
            The name of a term or coefficient, a dict of weights by coefficient name, a list of names or of dicts, or a
            matrix with one column per coefficient.
        value : float or array_like, default 0
            The value under the null hypothesis: one for all contrasts, or one per contrast.
        type : {"expected", "observed", "HC0", "HC1", "HC2", "HC3"}, optional
            The covariance estimator, as in `vcov`.
        cluster : str or array_like, optional
            The clusters of a cluster-robust covariance, as in `vcov`.

        Returns
        -------
        HypothesisTest
            An F test if the dispersion is estimated, and otherwise a chi-squared test.

        Raises
        ------
        ValueError
            If `contrast` has an unknown name, `contrast` or `value` has the wrong shape, or the contrasts are not
            estimable, have no finite estimate, are linearly dependent or have a singular covariance.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Age + Eth", jg.datasets.load("quine"), family="poisson")
        >>> fit.wald_test("Age").df, fit.wald_test({"AgeF3": 1, "AgeF2": -1}).df
        (3, 1)
        """
        return wald.run_wald_test(self._select_covariance(type, cluster), contrast, value)

    @check_keywords
    @_apply_blas_limit
    def dispersion_test(
        self,
        method: DispersionMethod = "farrington",
        *,
        alternative: Alternative = "greater",
        n: int = 999,
        seed: Seed = None,
    ) -> HypothesisTest:
        """Test the Poisson model with this fit's terms for overdispersion or underdispersion.

        Parameters
        ----------
        method : {"farrington", "pearson", "score", "cameron_trivedi", "lr", "bootstrap"}, default "farrington"
            The test. `"lr"` is the likelihood ratio against the negative binomial, and `"bootstrap"` is the parametric
            bootstrap of the Pearson statistic.
        alternative : {"greater", "less", "two-sided"}, default "greater"
            Whether the variance under the alternative hypothesis is greater than the mean, less, or either.
        n : int, default 999
            The number of samples that `method="bootstrap"` refits.
        seed : int or numpy.random.Generator, optional
            The random seed of `method="bootstrap"`.

        Returns
        -------
        HypothesisTest
            The test. Except with `method="lr"`, its `estimate` is the Pearson dispersion of the Poisson fit.

        Raises
        ------
        ValueError
            If an option is invalid, or `method="lr"` has an `alternative` other than `"greater"`. Also unless this is
            a converged fit of untruncated counts, with one linear predictor, no `weights` and `df_residual > 0`.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> test = fit.dispersion_test()
        >>> round(test.estimate, 1), test.p_value < 0.001
        (14.9, True)
        """
        return run_dispersion_test(self._estimate, method, alternative, n, seed)

    @check_keywords
    @_apply_blas_limit
    def zero_test(self, *, alternative: Alternative = "greater") -> HypothesisTest:
        """Test whether the number of zeros differs from its expectation under this fit.

        Parameters
        ----------
        alternative : {"greater", "less", "two-sided"}, default "greater"
            Whether the alternative hypothesis has more zeros than the model, fewer, or either.

        Returns
        -------
        HypothesisTest
            The test, whose `estimate` is the observed minus the expected number of zeros.

        Raises
        ------
        ValueError
            If `alternative` is unknown, the model is not a GLM with a likelihood, or `dispersion_test` rejects the fit.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> round(fit.zero_test().estimate, 1)
        9.0
        """
        return zeros.run_zero_test(self._estimate, alternative)

    # Resampling

    @_apply_blas_limit
    def loocv(self) -> CrossValidation:
        """Run leave-one-out cross-validation. Each fold is an exact refit, which includes theta.

        Returns
        -------
        CrossValidation
            The held-out predictions and their scores.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Sepal.Width ~ Sepal.Length + Petal.Length", jg.datasets.load("iris"), family="gaussian")
        >>> round(fit.loocv().mse, 7)
        0.1069126
        """
        return run_leave_one_out(self._estimate)

    @check_keywords
    @_apply_blas_limit
    def kfold(self, k: int | None = None, *, folds: ColumnLike | None = None, seed: Seed = None) -> CrossValidation:
        """Run k-fold cross-validation. Each fold is an exact refit, which includes theta.

        Parameters
        ----------
        k : int, optional
            The number of random folds of equal size. The default is 10.
        folds : str or array_like, optional
            Fixed folds instead of random ones: a column name, or a label for each row of the input data.
        seed : int or numpy.random.Generator, optional
            The random seed of the fold assignment.

        Returns
        -------
        CrossValidation
            The held-out predictions and their scores.

        Raises
        ------
        ValueError
            If `k` is less than 2 or greater than the number of observations, or `folds` is passed with `k` or `seed`.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> round(fit.kfold(folds="Age").mse, 1)
        272.9
        """
        return run_k_fold(self._estimate, k, folds, seed)

    @check_keywords
    @_apply_blas_limit
    def bootstrap(
        self,
        n: int | None = None,
        *,
        kind: BootstrapKind = "cases",
        seed: Seed = None,
        cluster: ColumnLike | None = None,
        strata: ColumnLike | None = None,
        indices: ArrayLike | None = None,
    ) -> Bootstrap:
        """Refit the model, including theta, to bootstrap resamples.

        Parameters
        ----------
        n : int, optional
            The number of resamples. The default is 2,000, or the number of rows of `indices`.
        kind : {"cases", "cluster", "parametric", "bayesian"}, default "cases"
            What each resample draws: observations, clusters, responses from the fit, or random weights.
        seed : int or numpy.random.Generator, optional
            The random seed.
        cluster : str or array_like, optional
            The clusters of `kind="cluster"`: a column name, or a label for each row of the input data.
        strata : str or array_like, optional
            The strata within which cases or clusters are drawn, in the same form as `cluster`.
        indices : array_like of int, shape (n, nobs), optional
            Fixed resamples for `kind="cases"`, as zero-based indices into the observations used.

        Returns
        -------
        Bootstrap
            The replicates, with their standard errors and confidence intervals.

        Raises
        ------
        ValueError
            If `n`, `kind` or `indices` is invalid, or `cluster`, `strata` or `indices` does not apply to `kind`.
        DataError
            If `cluster` or `strata` has a missing value, there is only one cluster, or a cluster spans several strata.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> fit.bootstrap(200, seed=0).se.round(2).to_dict()
        {'(Intercept)': 0.1, 'EthN': 0.17}
        """
        return run_bootstrap(build_scheme(self._estimate, n, kind, seed, cluster, strata, indices))

    # Plots

    @check_keywords
    def plot(self, *, seed: Seed = 0, ax: Sequence[Axes] | np.ndarray | None = None) -> Figure:
        """Plot four diagnostics: residuals against the linear predictor, normal quantiles, scale and influence.

        Parameters
        ----------
        seed : int or numpy.random.Generator, default 0
            The random seed of the quantile residuals.
        ax : sequence of matplotlib.axes.Axes, optional
            Four axes to draw on. The default creates a figure.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that contains the plot.

        Raises
        ------
        ImportError
            If matplotlib is not installed.
        ValueError
            If `ax` has fewer than four axes.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> len(fit.plot().axes)
        4
        """
        return plots.plot_diagnostics(self._estimate, seed, ax)

    @check_keywords
    def rootogram(self, *, max_count: int | None = None, ax: Axes | None = None) -> Figure:
        """Plot a hanging rootogram. A bar that ends below zero is a count observed more often than expected.

        Parameters
        ----------
        max_count : int, optional
            The largest count before the bar of the upper tail. The default is the 99.5th percentile of the response,
            and at least 5.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. The default creates a figure.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that contains the plot.

        Raises
        ------
        ImportError
            If matplotlib is not installed.
        ValueError
            If the fit has no likelihood for counts, or `max_count` is not a positive integer or exceeds the size limit.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> figure = fit.rootogram(max_count=40)
        """
        frequencies = distribution.compute_count_frequencies(self._estimate, max_count)
        return plots.plot_rootogram(frequencies, self._estimate.model.response_name, ax)

    @check_keywords
    def mean_variance(self, *others: Fit, bins: int = 15) -> MeanVariance:
        """Estimate the variance of the response within quantile bins of the fitted mean.

        Parameters
        ----------
        *others : Fit
            Further fits, whose variance functions the plot of the result includes.
        bins : int, default 15
            The maximum number of bins. Equal fitted means share a bin.

        Returns
        -------
        MeanVariance
            The mean and variance of each bin. Its `plot` adds the variance functions of this fit and `others`.

        Raises
        ------
        ValueError
            If `bins` is not a positive integer, or exceeds the size limit.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> fit.mean_variance().table["mean"].round(2).tolist()
        [12.18, 21.23]
        """
        estimates = [fit._estimate for fit in (self, *others)]
        labels = summary.build_fit_labels(estimates, None)
        return compute_fitted_mean_variance(dict(zip(labels, estimates, strict=True)), bins)

    @check_keywords
    def plot_coefficients(
        self,
        *,
        level: float = 0.95,
        type: CovarianceType | None = None,
        cluster: ColumnLike | None = None,
        ax: Axes | None = None,
    ) -> Figure:
        """Draw a forest plot of the coefficients with Wald intervals.

        Under the log and logit links, the plot shows rate, risk or odds ratios. It omits the intercepts, unless the
        model has no other coefficient.

        Parameters
        ----------
        level : float, default 0.95
            The confidence level.
        type : {"expected", "observed", "HC0", "HC1", "HC2", "HC3"}, optional
            The covariance estimator, as in `vcov`.
        cluster : str or array_like, optional
            The clusters of a cluster-robust covariance, as in `vcov`.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. The default creates a figure.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that contains the plot.

        Raises
        ------
        ImportError
            If matplotlib is not installed.
        ValueError
            If `level` is not in (0, 1), or `vcov` rejects `type` or `cluster`.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
        >>> fit.plot_coefficients().axes[0].get_xlabel()
        'Rate ratio, with 95% interval'
        """
        covariance, ratio_label = self._select_covariance(type, cluster), _get_ratio_label(self.family)
        is_ratio = ratio_label is not None
        table = summary.build_tidy_frame(covariance, covariance.compute_wald_limits(level), exponentiate=is_ratio)
        slopes = table[~table.index.str.endswith("(Intercept)")]
        axis_label = f"{ratio_label or 'Coefficient'}, with {level * 100:g}% interval"
        return plots.plot_forest(slopes if len(slopes) else table, axis_label, is_ratio, ax)

    @check_keywords
    def plot_effect(
        self,
        predictor: str,
        *,
        level: float = 0.95,
        type: CovarianceType | None = None,
        cluster: ColumnLike | None = None,
        ax: Axes | None = None,
    ) -> Figure:
        """Plot the average prediction against one predictor, with a pointwise confidence band.

        Parameters
        ----------
        predictor : str
            The name of the column to vary. The other columns keep their observed values.
        level : float, default 0.95
            The confidence level.
        type : {"expected", "observed", "HC0", "HC1", "HC2", "HC3"}, optional
            The covariance estimator, as in `vcov`.
        cluster : str or array_like, optional
            The clusters of a cluster-robust covariance, as in `vcov`.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. The default creates a figure.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that contains the plot.

        Raises
        ------
        ImportError
            If matplotlib is not installed.
        ValueError
            If `predictor` is unknown, `level` is not in (0, 1), or `vcov` rejects `type` or `cluster`.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("Days ~ Age + Eth", jg.datasets.load("quine"), family="poisson")
        >>> figure = fit.plot_effect("Age")
        """
        curve = margins.compute_effect_curve(self._select_covariance(type, cluster), predictor, level)
        return plots.plot_effect(curve, self._estimate.model.response_name, ax)

    @check_keywords
    def plot_roc(self, *, ax: Axes | None = None) -> Figure:
        """Plot the in-sample receiver operating characteristic (ROC) curve of a binomial fit.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. The default creates a figure.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that contains the plot.

        Raises
        ------
        ImportError
            If matplotlib is not installed.
        ValueError
            If the family is not binomial or quasi-binomial.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fit = jg.glm("I(Days > 10) ~ Age + Eth", jg.datasets.load("quine"), family="binomial")
        >>> figure = fit.plot_roc()
        """
        if not self.family.is_binomial:
            raise ValueError(f"plot_roc() requires a binomial fit, got family={self.family.name!r}.")
        model = self._estimate.model
        return plots.plot_roc(diagnostics.compute_roc_curve(model.y, self._estimate.row_values.mean, model.weights), ax)
