"""The estimates of several models with the same terms. A single fit is a batch of one."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from jaxglm.arrays import to_dense
from jaxglm.errors import Status, get_status_names
from jaxglm.execution.problem import SolveOutput
from jaxglm.families import Family
from jaxglm.linalg.basis import Basis
from jaxglm.recovery.result import BatchOutput
from jaxglm.runtime.threads import limit_blas_threads

type Contrasts = np.ndarray | sparse.csr_array  # (contrasts, rank): linear functions of the coordinates

_MIN_RELATIVE_VARIANCE = 1e-14  # below this fraction of the trace, an active constraint fixes a contrast


def compute_contrast_variances(covariances: np.ndarray, contrasts: Contrasts) -> np.ndarray:
    """Return the diagonal of `contrasts @ covariance @ contrasts.T` for each model, (models, contrasts)."""
    (model_count, rank, _), contrast_count = covariances.shape, contrasts.shape[0]
    products = contrasts @ covariances.reshape(model_count * rank, rank).T
    return np.einsum("cmr,cr->mc", products.reshape(contrast_count, model_count, rank), to_dense(contrasts))


@dataclass(frozen=True, eq=False)
class Estimates:
    """Solver results in the coordinates of `basis`. Every array has the models on its first axis."""

    family: Family  # a shape that is given, and not estimated, may have a value for each model
    basis: Basis
    batch: BatchOutput
    nobs: np.ndarray
    full_rank: int  # of a model that loses no column; below `basis.rank` for a submodel
    is_single_fit: bool = False  # if so, report the last iterate of an unconverged run, and R's rank under separation

    def __len__(self) -> int:
        return len(self.output.status)

    @property
    def output(self) -> SolveOutput:
        """The solver's arrays."""
        return self.batch.output

    @property
    def is_converged(self) -> np.ndarray:
        """Whether each model reached its maximum, or its limit under separation."""
        return (self.output.status != Status.NOT_CONVERGED) & (self.output.status != Status.STALLED)

    @property
    def is_ok(self) -> np.ndarray:
        """Whether each model has a finite, unique maximum in the interior."""
        return self.output.status == Status.OK

    @property
    def status_names(self) -> np.ndarray:
        """The status of each model, as results show it."""
        return get_status_names(self.output.status)

    def mask_unconverged(self, values: np.ndarray | float) -> np.ndarray:
        """Return `values`, one for each model, with NaN for the members of a batch that did not converge."""
        return np.where(self.is_converged | self.is_single_fit, values, np.nan)

    @property
    def coordinates(self) -> np.ndarray:
        """The estimates in the basis, (models, rank)."""
        return self.output.coef[:, : self.basis.rank]

    @property
    def ranks(self) -> np.ndarray:
        """The rank of each model's design."""
        ranks = np.full(len(self), self.full_rank)
        if not self.is_single_fit:
            ranks[list(self.batch.separations)] = [separation.rank for separation in self.batch.separations.values()]
        return ranks

    @property
    def df_residual(self) -> np.ndarray:
        """`nobs` less the rank, and less an estimated shape if the family has no saturated model."""
        return self.nobs - self.ranks - (self.family.estimates_shape and not self.family.has_saturated_model)

    @property
    def reference_df(self) -> np.ndarray:
        """The degrees of freedom of t and F tests. Infinite, for z and chi-squared, if the dispersion is known."""
        return self.df_residual if self.family.estimates_dispersion else np.full(len(self), np.inf)

    @property
    def deviances(self) -> np.ndarray:
        """The residual deviances or, for a family without a saturated model, -2 log-likelihood."""
        deviances = self.output.deviance
        return self.mask_unconverged(np.maximum(deviances, 0) if self.family.has_saturated_model else deviances)

    @cached_property
    def dispersions(self) -> np.ndarray:
        """Pearson's estimate if the family has a dispersion, and otherwise 1."""
        if not self.family.estimates_dispersion:
            return self.mask_unconverged(1.0)
        df_residual = self.df_residual
        return self.mask_unconverged(self.output.pearson / np.where(df_residual > 0, df_residual, np.nan))

    @property
    def shapes(self) -> np.ndarray | float | None:
        """The estimated or given shape parameters, on the solver's scale, if the family has one."""
        return self.family.shape if self.output.shape is None else self.output.shape

    def get_shapes(self, name: str) -> np.ndarray:
        """Return each model's estimated or given shape as "theta" or "phi"; NaN if the family has no such parameter."""
        return self.mask_unconverged(self.family.convert_shape(name, self.shapes))

    @property
    def unscaled_covariances(self) -> np.ndarray:
        """The inverse information of the coordinates, at dispersion 1."""
        return self.output.covariance[:, : self.basis.rank, : self.basis.rank]

    @property
    def covariances(self) -> np.ndarray:
        """The model-based covariances of the coordinates."""
        if not self.family.estimates_dispersion:
            return self.unscaled_covariances
        return self.unscaled_covariances * self.dispersions[:, None, None]

    @cached_property
    def coef(self) -> np.ndarray:
        """The coefficients, (models, terms): NaN where aliased or undetermined, and infinite where separated."""
        return np.where(self.basis.aliased, np.nan, self.evaluate_contrasts(self.basis.transform))

    @cached_property
    def se(self) -> np.ndarray:
        """The model-based standard errors of the finite coefficients, (models, terms)."""
        return np.where(np.isfinite(self.coef), self.compute_standard_errors(self.basis.transform), np.nan)

    def evaluate_contrasts(self, contrasts: Contrasts) -> np.ndarray:
        """Return `contrasts @ coordinates`, (models, contrasts), in the limit for a separated model."""
        with limit_blas_threads(*self.output.coef.shape):
            values = (contrasts @ self.coordinates.T).T
        indices_by_separation = defaultdict(list)
        for index, separation in self.batch.separations.items():
            indices_by_separation[id(separation)].append(index)
        for indices in indices_by_separation.values():
            values[indices] = self.batch.separations[indices[0]].compute_limits(contrasts, values[indices])
        return self.mask_unconverged(values.T).T

    def compute_standard_errors(self, contrasts: Contrasts, covariances: np.ndarray | None = None) -> np.ndarray:
        """Return the standard errors of `contrasts`, (models, contrasts), by default from the model's covariances."""
        covariances = self.covariances if covariances is None else covariances
        with limit_blas_threads(*self.output.coef.shape):
            variances = compute_contrast_variances(covariances, contrasts)
        is_on_boundary = self.output.status == Status.BOUNDARY
        return np.sqrt(mask_constrained_variances(variances, covariances, contrasts, is_on_boundary))

    def compute_eta(self, Z: np.ndarray, model_indices: np.ndarray | None = None) -> np.ndarray:
        """Return the linear predictors of rows of the design, without the offset, as (predictors, rows).

        Row i belongs to model `model_indices[i]`, in ascending order, or by default to the first model. A value is
        infinite where separation gives that limit, and NaN where the model does not determine it.
        """
        masks = self.basis.predictor_masks
        if model_indices is None:
            eta, model_indices = (masks * self.coordinates[0]) @ Z.T, np.zeros(len(Z), int)
        else:
            eta = masks @ (Z * self.coordinates[model_indices]).T
        for index, separation in self.batch.separations.items():
            rows = slice(*np.searchsorted(model_indices, [index, index + 1]))
            for values, mask in zip(eta, masks, strict=True):
                values[rows] = separation.compute_limits(Z[rows] * mask, values[rows])
        return np.where((self.is_converged | self.is_single_fit)[model_indices], eta, np.nan)


def mask_constrained_variances(
    variances: np.ndarray, covariances: np.ndarray, contrasts: Contrasts, is_on_boundary: np.ndarray
) -> np.ndarray:
    """Return `variances` with NaN where one is negative, or where an active constraint fixes the contrast."""
    thresholds = np.zeros(variances.shape)
    if is_on_boundary.any():
        traces = np.abs(np.einsum("mii->m", covariances)) * is_on_boundary
        thresholds = _MIN_RELATIVE_VARIANCE * np.outer(traces, (contrasts * contrasts).sum(axis=1))
    return np.where(variances < thresholds, np.nan, variances)
