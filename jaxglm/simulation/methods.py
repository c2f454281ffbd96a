"""The interval methods and dispersion tests that a study compares, each applied to a batch of simulated samples."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Literal, NamedTuple, get_args

import numpy as np

from jaxglm.families import QuasiPoisson, as_family
from jaxglm.inference.covariance import compute_critical_value
from jaxglm.inference.dispersion import compute_dispersion_statistic
from jaxglm.inference.hypothesis import compute_boundary_p_value
from jaxglm.inference.sandwich import compute_hat_values, compute_leverage_inflation, compute_sandwich
from jaxglm.model import Estimates, Model
from jaxglm.model.collection.base import BatchFitOptions
from jaxglm.model.collection.columns import ColumnReader
from jaxglm.model.collection.responses import ResponseCollection
from jaxglm.model.refit import MultiplicityCounter, refit_resampled_responses
from jaxglm.resampling.intervals import compute_percentile_interval
from jaxglm.resampling.schemes import count_indices

type WaldMethod = Literal["poisson", "quasipoisson", "negative_binomial", "negative_binomial1"]
type RobustMethod = Literal["sandwich", "bootstrap"]
type TestMethod = Literal["farrington", "pearson", "score", "cameron_trivedi", "lr"]
type StudyMethod = WaldMethod | RobustMethod | TestMethod

WALD_METHODS: tuple[WaldMethod, ...] = get_args(WaldMethod.__value__)
TEST_METHODS: tuple[TestMethod, ...] = get_args(TestMethod.__value__)
STUDY_METHODS: tuple[StudyMethod, ...] = (*WALD_METHODS, *get_args(RobustMethod.__value__), *TEST_METHODS)


class IntervalEstimates(NamedTuple):
    """Estimates with their standard errors and bounds, each (samples, terms), and NaN where the method failed."""

    estimate: np.ndarray
    se: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class SampleBatch:
    """Samples `Y`, (samples, rows), on the design of the Poisson model `template`. Each family is fitted once."""

    def __init__(self, template: Model, Y: np.ndarray, level: float) -> None:
        self.template, self.Y, self.level = template, Y, level
        self._fits_by_family: dict[str, tuple[ResponseCollection, Estimates]] = {}
        self._poisson_models, self._poisson_fits = self._fit_family("poisson")

    def _fit_family(self, family: str) -> tuple[ResponseCollection, Estimates]:
        if family not in self._fits_by_family:
            models = ResponseCollection(
                replace(self.template, family=as_family(family)), ColumnReader(self.Y.T, "Y"), {}
            )
            self._fits_by_family[family] = models, models.fit(BatchFitOptions())
        return self._fits_by_family[family]

    def compute_intervals(
        self, method: StudyMethod, resample_count: int, rng: np.random.Generator
    ) -> IntervalEstimates:
        """Return the estimates and intervals of `method`. Only the bootstrap uses `resample_count` and `rng`."""
        fits = self._poisson_fits
        if method in ("negative_binomial", "negative_binomial1"):
            _, fits = self._fit_family(method)
        coef = np.where(fits.is_ok[:, None], fits.coef, np.nan)
        if method == "bootstrap":
            return self._compute_bootstrap_intervals(coef, resample_count, rng)
        if method == "quasipoisson":
            fits = replace(fits, family=QuasiPoisson())
        se = fits.compute_standard_errors(fits.basis.transform, self._compute_hc3() if method == "sandwich" else None)
        margin = compute_critical_value(self.level, fits.reference_df[:, None]) * se
        return IntervalEstimates(coef, se, coef - margin, coef + margin)

    @cached_property
    def _means_and_leverages(self) -> tuple[np.ndarray, np.ndarray]:
        """Those of the Poisson fits, (samples, rows). Under the log link, a row's working weight is its mean."""
        fits, columns = self._poisson_fits, self._poisson_models.columns
        mu = np.exp(np.where(fits.is_ok[:, None], fits.coordinates, 0) @ columns + self.template.offset)
        return mu, compute_hat_values(columns.T, mu, fits.unscaled_covariances)

    def _compute_hc3(self) -> np.ndarray:
        mu, leverages = self._means_and_leverages
        residuals = (self.Y - mu) * np.sqrt(compute_leverage_inflation(leverages, "HC3"))
        scores = (residuals[:, None] * self._poisson_models.columns).mT
        return compute_sandwich(self._poisson_fits.unscaled_covariances, [scores])

    def _compute_bootstrap_intervals(
        self, coef: np.ndarray, resample_count: int, rng: np.random.Generator
    ) -> IntervalEstimates:
        """Return percentile intervals from case resamples of the Poisson fits, refitted in one batch."""
        Z, fitted_indices = self._poisson_models.columns.T, np.flatnonzero(~np.isnan(coef[:, 0]))
        result = IntervalEstimates(coef, *np.full((3, *coef.shape), np.nan))
        if not len(fitted_indices):
            return result

        def build_counter(start: int, stop: int) -> MultiplicityCounter:
            return partial(count_indices, rng.integers(len(Z), size=(stop - start, len(Z))))

        refits = refit_resampled_responses(
            self.template, Z, self.Y, self._poisson_fits, fitted_indices.repeat(resample_count), build_counter
        )
        replicates = refits.coef.reshape(len(fitted_indices), resample_count, -1).swapaxes(1, 2)
        bounds = compute_percentile_interval(replicates, self.level)
        result.se[fitted_indices] = np.ma.masked_invalid(replicates).std(axis=-1, ddof=1).filled(np.nan)
        result.lower[fitted_indices], result.upper[fitted_indices] = bounds[..., 0], bounds[..., 1]
        return result

    def compute_p_values(self, method: StudyMethod) -> np.ndarray:
        """Return each sample's p-value in the overdispersion test `method`, or NaN if a fit failed."""
        is_ok = self._poisson_fits.is_ok
        if method == "lr":
            models, fits = self._fit_family("negative_binomial")
            statistics = 2 * (
                models.evaluate_log_likelihoods(fits)
                - self._poisson_models.evaluate_log_likelihoods(self._poisson_fits)
            )
            return np.where(is_ok & fits.is_ok, compute_boundary_p_value(statistics, 1), np.nan)
        mu, leverages = self._means_and_leverages
        with np.errstate(divide="ignore", invalid="ignore"):
            p_values = compute_dispersion_statistic(method, self.Y, mu, np.ones(mu.shape[1]), leverages)[1]
        return np.where(is_ok, p_values, np.nan)
