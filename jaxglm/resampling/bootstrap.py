"""The bootstrap of a fit: replicates, standard errors and confidence intervals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxglm.errors import BatchWarning, check_choice, check_keywords, check_level, emit_warning, format_list
from jaxglm.families import Family
from jaxglm.model import Detail
from jaxglm.model.refit import get_min_detail
from jaxglm.report import plots
from jaxglm.report.figure_types import Axes, Figure
from jaxglm.report.status import format_status_counts, warn_failed_models
from jaxglm.report.text import Report, build_frame_table
from jaxglm.resampling import intervals
from jaxglm.resampling.refitted import RefitResult, Refits, check_refit_count
from jaxglm.resampling.schemes import BootstrapScheme, Jackknife

type IntervalMethod = Literal["percentile", "basic", "bca", "studentized"]
type ParameterName = Literal["coef", "theta", "phi", "dispersion"]
type ParameterFunction = Callable[[pd.Series], ArrayLike | Mapping[str, float]]
type Quantity = ParameterName | ParameterFunction

_FINITE_DIFFERENCE_STEP = 1e-5  # in standard errors


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(RefitResult):
    """Bootstrap replicates of a fit's parameters, as returned by `Fit.bootstrap`.

    A replicate is NaN for a parameter that its resample cannot estimate. It is infinite for a coefficient under
    separation, and for theta if the resample is not overdispersed. Intervals omit NaN replicates and treat infinite
    ones as extreme order statistics; `se` uses only the finite replicates.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
    >>> fit.bootstrap(200, seed=0).coef.shape
    (200, 2)
    """

    _scheme: BootstrapScheme
    _refits: Refits

    @property
    def se(self) -> pd.Series:
        """The standard deviation of each coefficient's finite replicates."""
        return _compute_finite_std(self._refits.coef).rename("se")

    @check_keywords
    def confint(
        self, level: float = 0.95, *, method: IntervalMethod = "percentile", of: Quantity = "coef"
    ) -> pd.DataFrame:
        """Compute bootstrap confidence intervals, as R's `boot.ci` does.

        Parameters
        ----------
        level : float, default 0.95
            The confidence level, in (0, 1).
        method : {"percentile", "basic", "bca", "studentized"}, default "percentile"
            The type of interval. The first use of "bca" runs a jackknife, and that of "studentized" refits the
            replicates with their covariances. The dispersion has no model-based standard error, so its studentized
            pivot is the ratio of replicate to estimate.
        of : {"coef", "theta", "phi", "dispersion"} or callable, default "coef"
            The quantity. A function receives a Series of one replicate's coefficients, followed by `theta`, `phi` or
            `dispersion` if estimated, and returns a number, a sequence, a dict or a Series.

        Returns
        -------
        pandas.DataFrame
            The columns `lower` and `upper`, with one row for each component of the quantity.

        Raises
        ------
        ValueError
            If an option is invalid, the family does not estimate `of`, or `of="theta"` is estimated as infinite and
            `method` is not "percentile".

        Warns
        -----
        BatchWarning
            If the NaN replicates of a component exceed a tenth of one tail.

        Examples
        --------
        >>> import numpy as np
        >>> import jaxglm as jg
        >>> bootstrap = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson").bootstrap(200, seed=0)
        >>> bootstrap.confint(0.9, of=lambda parameters: np.exp(parameters["EthN"])).round(1)
               lower  upper
        value    0.4    0.8
        """
        check_level(level)
        check_choice("method", method, get_args(IntervalMethod.__value__))
        estimates, replicate_frame = _evaluate_quantity(self._original, of), _evaluate_quantity(self._refits, of)
        original, replicates = estimates.to_numpy()[0], replicate_frame.to_numpy().T
        if of == "theta" and np.isinf(original[0]) and method != "percentile":
            raise ValueError(
                f"method={method!r} requires a finite estimate, but theta is inf. "
                "Use method='percentile', or the fit's confint_theta()."
            )
        if method == "percentile":
            bounds = intervals.compute_percentile_interval(replicates, level)
        elif method == "basic":
            bounds = intervals.compute_basic_interval(original, replicates, level)
        elif method == "bca":
            refits, multiplicities, strata = self._jackknife
            jackknife_values = _evaluate_quantity(refits, of).to_numpy().T
            acceleration = intervals.compute_acceleration(jackknife_values, multiplicities, strata)
            bounds = intervals.compute_bca_interval(original, replicates, acceleration, level)
        else:
            bounds = self._compute_studentized_interval(of, original, replicates, level)
        _warn_of_missing_replicates(replicate_frame.loc[:, ~np.isnan(original)], level)
        if of in ("theta", "phi", "dispersion"):
            bounds = bounds.clip(min=0)
        return pd.DataFrame(bounds, replicate_frame.columns.copy(), ["lower", "upper"])

    def _compute_studentized_interval(
        self, of: Quantity, original: np.ndarray, replicates: np.ndarray, level: float
    ) -> np.ndarray:
        if of == "dispersion":  # its standard error is taken as proportional to its value
            return intervals.compute_studentized_interval(original, original, replicates, replicates, level)
        se = _compute_model_based_se(self._original, of)[0]
        replicate_se = _compute_model_based_se(self._refits_with_covariance, of).T
        if of != "theta":
            return intervals.compute_studentized_interval(original, se, replicates, replicate_se, level)
        with np.errstate(divide="ignore"):  # on the scale 1 / theta, theta = inf has a finite standard error
            bounds = intervals.compute_studentized_interval(1 / original, se, 1 / replicates, replicate_se, level)
            return 1 / bounds.clip(min=0)[:, ::-1]

    @cached_property
    def _original(self) -> Refits:
        return Refits.from_estimate(self._refits.estimate)

    @cached_property
    def _jackknife(self) -> Jackknife:
        return self._scheme.run_jackknife(get_min_detail(self._refits.estimate))

    @cached_property
    def _refits_with_covariance(self) -> Refits:
        count, rank = self._scheme.replicate_count, self._refits.estimate.basis.rank
        request = f"A studentized interval, with a {rank:,} by {rank:,} covariance for each of {count:,} replicates,"
        check_refit_count(request, count, rank * (rank + 1), "Use fewer replicates, or method='bca'.")
        return self._scheme.refit_replicates(Detail.COVARIANCE)

    @check_keywords
    def plot(self, of: Quantity = "coef", *, level: float = 0.95, ax: Axes | np.ndarray | None = None) -> Figure:
        """Plot histograms of the replicates, each with the estimate and the percentile interval.

        Parameters
        ----------
        of : {"coef", "theta", "phi", "dispersion"} or callable, default "coef"
            The quantity, as in `confint`. Each component gets one panel.
        level : float, default 0.95
            The confidence level of the intervals.
        ax : matplotlib.axes.Axes or array of them, optional
            The axes to draw on, one for each panel. By default a new figure is created.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that contains the panels.

        Raises
        ------
        ValueError
            If an option is invalid, or the family does not estimate `of`.

        Examples
        --------
        >>> import jaxglm as jg
        >>> bootstrap = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson").bootstrap(200, seed=0)
        >>> [panel.get_title() for panel in bootstrap.plot().axes]
        ['(Intercept)', 'EthN']
        """
        estimates = _evaluate_quantity(self._original, of).iloc[0].dropna()
        replicates = _evaluate_quantity(self._refits, of)[estimates.index]
        return plots.plot_replicates(replicates, estimates, self.confint(level, of=of), ax)

    def _build_report(self) -> Report:
        estimates, replicates = _collect_parameters(self._original).iloc[0], _collect_parameters(self._refits)
        table = pd.DataFrame({"estimate": estimates, "se": _compute_finite_std(replicates)})
        table[["2.5 %", "97.5 %"]] = intervals.compute_percentile_interval(replicates.to_numpy().T, 0.95)
        title = f"Bootstrap ({self._scheme.kind}), {len(self.status):,} replicates: {format_status_counts(self.status)}"
        return Report.from_blocks(title, build_frame_table(table))


def _compute_finite_std(replicates: pd.DataFrame) -> pd.Series:
    return replicates.where(np.isfinite(replicates)).std()


def _get_nuisance_names(family: Family) -> list[str]:
    """Return the names of the parameters other than coefficients that `family` estimates."""
    return [str(family.shape_name)] * family.estimates_shape + ["dispersion"] * family.estimates_dispersion


def _collect_parameters(refits: Refits) -> pd.DataFrame:
    """Return the coefficients of `refits`, followed by the shape or the dispersion if it is estimated."""
    names = _get_nuisance_names(refits.estimate.model.family)
    return pd.concat([refits.coef, *(getattr(refits, name) for name in names if name not in refits.coef)], axis=1)


def _evaluate_quantity(refits: Refits, of: Quantity) -> pd.DataFrame:
    """Return the quantity `of` in each of `refits`, (refits, components)."""
    if callable(of):
        return _apply_by_row(of, _collect_parameters(refits))
    check_choice("of", of, get_args(ParameterName.__value__))
    family = refits.estimate.model.family
    if of not in ("coef", *_get_nuisance_names(family)):
        raise ValueError(f"of={of!r} has no interval, because {family!r} does not estimate {of}.")
    return pd.DataFrame(getattr(refits, of))


def _apply_by_row(function: ParameterFunction, parameters: pd.DataFrame) -> pd.DataFrame:
    """Apply the user's `function` to a copy of each row of `parameters`, since it may mutate its argument."""
    with np.errstate(all="ignore"):
        results = [
            function(pd.Series(row, parameters.columns.copy(deep=True), copy=True)) for row in parameters.to_numpy()
        ]
    if isinstance(results[0], pd.Series | dict):
        return pd.DataFrame(results, parameters.index, dtype=float)
    values = np.array(results, float).reshape(len(results), -1)
    return pd.DataFrame(values, parameters.index, ["value"] if values.shape[1] == 1 else None)


def _compute_model_based_se(refits: Refits, of: Quantity) -> np.ndarray:
    """Return the model-based standard errors of `of`, (refits, components). For "theta", those of 1 / theta."""
    estimates = refits.estimates
    output = estimates.output
    with np.errstate(divide="ignore", invalid="ignore"):
        shape_se = None if output.shape is None else 1 / np.sqrt(np.abs(output.shape_information))[:, None]
    if callable(of):
        return _compute_delta_method_se(refits, of, shape_se)
    if of == "coef":
        unscaled_se = estimates.compute_standard_errors(refits.estimate.basis.transform, estimates.unscaled_covariances)
        return np.nan_to_num(unscaled_se) * np.sqrt(refits.dispersion.to_numpy())[:, None]
    assert shape_se is not None
    return shape_se


def _compute_delta_method_se(refits: Refits, function: ParameterFunction, shape_se: np.ndarray | None) -> np.ndarray:
    """Return the standard errors of `function`, by finite differences along a square root of each covariance."""
    output, transform, rank = refits.estimates.output, refits.estimate.basis.transform, refits.estimate.basis.rank
    parameters, coef_count = _collect_parameters(refits), len(transform)
    covariance = output.covariance[:, :rank, :rank] * refits.dispersion.to_numpy()[:, None, None]
    # If the covariance is joint with the shape, this is the change in the coordinates per standard error of the shape.
    shape_effect = np.zeros(covariance.shape[:2])
    if output.shape_sensitivity is not None:
        shape_effect = np.nan_to_num(-output.shape_sensitivity[:, :rank] * shape_se)
    conditional_covariance = np.nan_to_num(covariance) - shape_effect[:, :, None] * shape_effect[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(conditional_covariance)
    covariance_root = transform @ (eigenvectors * np.sqrt(np.abs(eigenvalues))[:, None])

    directions = np.zeros((rank + 1, *parameters.shape))  # the last one perturbs the shape or the dispersion
    directions[:rank, :, :coef_count] = covariance_root.transpose(2, 0, 1)
    if parameters.shape[1] > coef_count:
        directions[rank, :, :coef_count] = shape_effect @ transform.T
        nuisance = np.nan_to_num(parameters.to_numpy()[:, -1], posinf=0)
        if shape_se is None:  # the normal-theory standard error of a variance
            directions[rank, :, -1] = nuisance * (2 / refits.estimates.nobs) ** 0.5
        else:  # `shape_se` refers to 1 / theta
            directions[rank, :, -1] = shape_se[:, 0] * (-(nuisance**2) if parameters.columns[-1] == "theta" else 1)

    values = _apply_by_row(function, parameters).to_numpy()
    with np.errstate(invalid="ignore"):
        perturbed = (parameters + _FINITE_DIFFERENCE_STEP * direction for direction in directions)
        differences = np.array([_apply_by_row(function, frame).to_numpy() - values for frame in perturbed])
        return np.linalg.norm(differences, axis=0) / _FINITE_DIFFERENCE_STEP


def _warn_of_missing_replicates(replicates: pd.DataFrame, level: float) -> None:
    """Warn if the fraction of NaN in a column of `replicates` exceeds a tenth of one tail at `level`."""
    missing_fractions = replicates.isna().mean()
    if len(excessive := missing_fractions[missing_fractions > (1 - level) / 20]):
        emit_warning(
            f"Up to {excessive.max():.1%} of the replicates have no value for {format_list(excessive.index)}, which "
            "can bias the interval. Merge rare levels, or resample within them with strata=.",
            BatchWarning,
        )


def run_bootstrap(scheme: BootstrapScheme) -> Bootstrap:
    """Refit the replicates of `scheme`, and warn of those that are not ordinary fits."""
    result = Bootstrap(scheme, scheme.refit_replicates(get_min_detail(scheme.estimate)))
    consequence = "Coefficients that they cannot estimate are NaN or infinite in `coef`, and omitted from `se`."
    warn_failed_models(result.status, "resamples", consequence)
    return result
