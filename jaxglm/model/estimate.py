"""The estimate of one model, and the statistics that need no further input."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import log, nan

import numpy as np
from jax import tree

from jaxglm import tuning
from jaxglm.design.limits import check_matrix_size
from jaxglm.errors import ConvergenceWarning, Status, emit_warning
from jaxglm.execution.blocked_design import BlockedDesign
from jaxglm.families import Family
from jaxglm.linalg.basis import Basis
from jaxglm.model.distribution import Distribution
from jaxglm.model.estimates import Contrasts, Estimates
from jaxglm.model.likelihood import FlatObservations, compute_likelihood_dispersions, compute_log_likelihoods
from jaxglm.model.matrix_free import compute_matrix_free_covariance
from jaxglm.model.problems import DesignMatrix, build_single_problem
from jaxglm.model.specification import Model
from jaxglm.recovery.policy import maximize_likelihood
from jaxglm.recovery.result import BatchOutput, RecoveredOutput
from jaxglm.recovery.separation import Separation
from jaxglm.rowwise.evaluation import compute_variances, differentiate_rows, evaluate_rows, evaluate_rows_and_null
from jaxglm.rowwise.formulas import RowDerivatives, RowValues

_UNCONVERGED_STATUSES = (Status.NOT_CONVERGED, Status.STALLED)


@dataclass(frozen=True, eq=False)
class Estimate:
    """The maximum-likelihood estimate of `model`. `Z`, `coordinates` and `covariance` are in `basis`."""

    model: Model
    basis: Basis
    matrix: DesignMatrix  # the design in `basis`; read its values through `get_verified_matrix`
    solution: RecoveredOutput
    undetermined_rows: np.ndarray  # the indices of the rows of weight zero whose eta is not estimable
    confounded: np.ndarray | None = None  # for a member of a batch, the mask of coefficients that it cannot identify

    @cached_property
    def Z(self) -> np.ndarray:
        """The design as an array, (n, rank)."""
        if isinstance(self.matrix, np.ndarray):
            return self.matrix
        check_matrix_size(*self.matrix.shape)
        return self.get_verified_matrix() @ np.eye(self.basis.rank)

    def iterate_blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Return an iterator over row slices and their blocks of `Z`, which does not form all of `Z`."""
        matrix, size = self.get_verified_matrix(), max(tuning.HOST_BLOCK_ELEMENTS // max(self.basis.rank, 1), 1)
        return ((rows := slice(start, start + size), matrix[rows]) for start in range(0, len(self.model.y), size))

    def get_verified_matrix(self) -> DesignMatrix:
        """Return `matrix`, or raise DataError if it refers to an X that the caller has edited since the fit."""
        if isinstance(self.matrix, BlockedDesign):
            self.model.observations.check_unchanged()
        return self.matrix

    @cached_property
    def as_batch(self) -> Estimates:
        """The estimate as a batch of one, which implements the statistics that batches share."""
        output = tree.map(lambda values: np.asarray(values)[None], self.solution.output)
        batch = BatchOutput(output, {} if self.separation is None else {0: self.separation})
        nobs = np.array([self.model.nobs])
        return Estimates(self.model.family, self.basis, batch, nobs, self.basis.rank, is_single_fit=True)

    @property
    def separation(self) -> Separation | None:
        """The directions along which the estimate is infinite, if there are any."""
        return self.solution.separation

    @property
    def active_set(self) -> np.ndarray | None:
        """The mask of the rows whose mean is on a bound of its range, if there are any."""
        return self.solution.active_set

    @property
    def shape(self) -> float | None:
        """The estimated shape parameter, on the solver's scale, if the family has one."""
        return None if (shape := self.solution.output.shape) is None else float(shape)

    @property
    def n_iter(self) -> int:
        """The number of iterations."""
        return int(self.solution.output.n_iter)

    @property
    def status(self) -> Status:
        """The status after recovery."""
        return Status(int(self.solution.output.status))

    @property
    def converged(self) -> bool:
        """Whether the fit reached its maximum, or its limit under separation."""
        return self.status not in _UNCONVERGED_STATUSES

    @property
    def coordinates(self) -> np.ndarray:
        """The estimate in `basis`, (rank,). Under separation, that of the finite part."""
        return self.solution.output.coef[: self.basis.rank]

    @cached_property
    def covariance(self) -> np.ndarray:
        """The inverse of the expected information, at dispersion 1."""
        if (covariance := self.solution.output.covariance) is not None:
            return covariance[: self.basis.rank, : self.basis.rank]
        matrix = self.get_verified_matrix()
        assert isinstance(matrix, BlockedDesign)  # only a matrix-free fit omits the covariance
        working_weights = self.model.weights * np.nan_to_num(self.derivatives.expected)
        return compute_matrix_free_covariance(matrix, working_weights, self.separation)

    @cached_property
    def family(self) -> Family:
        """The family with its shape fixed at the estimate."""
        if self.shape is None:
            return self.model.family
        # The shape is NaN if every row is separated, and then any value gives the same fit.
        return self.model.family.with_shape(float(np.nan_to_num(self.shape)))

    def evaluate_contrasts(self, contrasts: Contrasts) -> np.ndarray:
        """Return `contrasts @ coordinates`, in the limit for a separated fit."""
        return self.as_batch.evaluate_contrasts(contrasts)[0]

    def compute_coordinate_gradients(self, Z: np.ndarray, eta_gradients: np.ndarray) -> np.ndarray:
        """Return the gradients in the coordinates, (rows, rank), from rows of `Z` and gradients shaped like `eta`."""
        return Z * (
            eta_gradients[self.basis.predictor_indices].T if self.basis.predictor_splits else eta_gradients[:, None]
        )

    @property
    def is_unidentified(self) -> np.ndarray:
        """The mask of the coefficients that are reported as NaN."""
        return self.basis.aliased if self.confounded is None else self.basis.aliased | self.confounded

    @cached_property
    def coef(self) -> np.ndarray:
        """The coefficients: NaN where unidentified, and infinite where separated."""
        return np.where(self.is_unidentified, nan, self.as_batch.coef[0])

    @cached_property
    def eta(self) -> np.ndarray:
        """The linear predictor with its offset, (n,) or (predictors, n); NaN in `undetermined_rows`."""
        model, matrix, separation = self.model, self.get_verified_matrix(), self.separation
        if self.basis.predictor_splits:
            assert isinstance(matrix, np.ndarray)  # a design with several linear predictors is always formed
            eta = (self.basis.predictor_masks * self.coordinates) @ matrix.T + model.offset
            eta[:, self.undetermined_rows] = nan
            return eta
        eta = matrix @ self.coordinates
        if separation is not None and (zero_weight_rows := np.flatnonzero(model.weights == 0)).size:
            eta[zero_weight_rows] = self.evaluate_contrasts(matrix[zero_weight_rows])
        eta += model.offset
        for is_exact_fit in (None if separation is None else separation.is_separated, self.active_set):
            if is_exact_fit is not None:
                for endpoint, boundary_eta in self.family.boundary_etas.items():
                    eta[is_exact_fit[: len(eta)] & (model.y == endpoint)] = boundary_eta
        eta[self.undetermined_rows] = nan
        return eta

    @cached_property
    def _row_values_and_null_deviances(self) -> tuple[RowValues, np.ndarray]:
        """The row values, and the unit deviances at the weighted mean response, from one compiled program."""
        model, observations = self.model, self._flatten_observations()
        null_mean = model.weights @ model.y / model.weights.sum()
        (dispersion,) = compute_likelihood_dispersions(self.family, self.as_batch.deviances, observations)
        return evaluate_rows_and_null(self.family, model.y, self.eta, model.trials, float(dispersion), null_mean)

    @property
    def row_values(self) -> RowValues:
        """The mean and the likelihood terms of each row."""
        return self._row_values_and_null_deviances[0]

    @cached_property
    def derivatives(self) -> RowDerivatives:
        """The derivatives in eta of each row, at weight and dispersion 1."""
        return differentiate_rows(self.family, self.model.y, self.eta)

    @cached_property
    def variances(self) -> np.ndarray:
        """The variance of each response, at weight and dispersion 1."""
        if self.family.supports_irls:
            return self.family.variance(self.row_values.mean)
        return compute_variances(self.family, self.eta)

    def build_distribution(self, rows: slice | np.ndarray) -> Distribution:
        """Return the distribution of the responses in `rows`. A row of weight zero gets one trial."""
        trials = self.model.trials[rows]
        return Distribution(self.family, self.eta[..., rows], np.where(trials > 0, trials, 1), self.dispersion)

    def require_expected_information(self, message_prefix: str) -> None:
        """Raise ValueError, starting with `message_prefix`, if the family has no expected information."""
        if not self.family.has_expected_information:
            raise ValueError(
                f"{message_prefix} only for exponential families, "
                f"and {self.family.name} is defined by its likelihood alone."
            )

    @property
    def deviance(self) -> float:
        """The residual deviance or, for a family without a saturated model, -2 log-likelihood."""
        return float(self.as_batch.deviances[0])

    @property
    def pearson_chi2(self) -> float:
        """The sum of the squared Pearson residuals."""
        return float(self.solution.output.pearson)

    @property
    def df_residual(self) -> int:
        """The residual degrees of freedom."""
        return int(self.as_batch.df_residual[0])

    @property
    def df_null(self) -> int:
        """The residual degrees of freedom of the null model."""
        return self.model.nobs - self.model.observations.design.has_intercept

    @property
    def dispersion(self) -> float:
        """Pearson's estimate if the family has a dispersion, and otherwise 1."""
        return float(self.as_batch.dispersions[0])

    def _flatten_observations(self) -> FlatObservations:
        model = self.model
        model_indices = np.broadcast_to(0, len(model.y))
        return FlatObservations(model_indices, model.y, model.prior_weights, model.trials, model.frequencies)

    @cached_property
    def loglik(self) -> float:
        """The maximised log-likelihood; NaN if the model has no likelihood."""
        if not self.model.has_likelihood:
            return nan
        blocks, deviances = [self._flatten_observations()], self.as_batch.deviances
        return float(compute_log_likelihoods(self.family, deviances, blocks, lambda *_: self.row_values.saturated)[0])

    @property
    def n_parameters(self) -> int:
        """The rank, plus one for an estimated shape or dispersion."""
        return self.basis.rank + (self.model.family.estimates_shape or self.family.estimates_dispersion)

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return 2 * self.n_parameters - 2 * self.loglik

    @property
    def bic(self) -> float:
        """The Bayesian information criterion. As in R, its sample size includes rows of weight zero."""
        return log(self.model.frequencies.sum()) * self.n_parameters - 2 * self.loglik

    def compute_shape_and_se(self, name: str) -> tuple[float, float]:
        """Return the shape as parameter `name`, "theta" or "phi", and its delta-method standard error."""
        shape, information = self.solution.output.shape, self.solution.output.shape_information
        value = float(self.family.convert_shape(name, self.family.shape if shape is None else shape))
        if information is None or not (information > 0 and shape > 0):
            return value, nan
        abs_derivative = value**2 if name == "theta" else value / shape
        return value, float(abs_derivative / information**0.5)

    @property
    def theta(self) -> float:
        """The estimated or given theta; NaN if the family has none."""
        return self.compute_shape_and_se("theta")[0]

    @property
    def theta_se(self) -> float:
        """The standard error of `theta`; NaN unless that is estimated and finite."""
        return self.compute_shape_and_se("theta")[1]

    @property
    def phi(self) -> float:
        """The estimated or given phi; NaN if the family has none."""
        return self.compute_shape_and_se("phi")[0]

    @property
    def phi_se(self) -> float:
        """The standard error of `phi`; NaN unless that is estimated and in the interior of its range."""
        return self.compute_shape_and_se("phi")[1]

    @cached_property
    def null_deviance(self) -> float:
        """The deviance with only the offset and any intercept, at this fit's shape; NaN if its refit fails."""
        model, has_weight = self.model, self.model.weights > 0
        if not self.family.has_saturated_model:
            return nan
        if not model.observations.design.has_intercept:
            unit_deviances = evaluate_rows(self.family, model.y, model.offset).unit_deviance
        elif model.observations.offset is None:
            unit_deviances = self._row_values_and_null_deviances[1]
        else:
            return self._refit_null_deviance()
        return float(model.weights[has_weight] @ unit_deviances[has_weight])

    def _refit_null_deviance(self) -> float:
        """Return the deviance of a refit with only the intercept and the offset, which has no closed form."""
        problem = build_single_problem(self.model, np.ones((len(self.model.y), 1)), like=self.matrix)
        start = problem.start._replace(shape=self.solution.output.shape)
        problem = problem._replace(start=start, options=problem.options._replace(is_shape_fixed=True))
        output = maximize_likelihood(problem).output
        if int(output.status) not in _UNCONVERGED_STATUSES:
            return float(output.deviance)
        emit_warning(
            "null_deviance is NaN, because the model with only the intercept and the offset did not converge. "
            "Check the offset for extreme values.",
            ConvergenceWarning,
        )
        return nan
