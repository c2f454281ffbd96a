"""The base class of a collection of models with the same terms, which are fitted and tested in one batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxglm.errors import DataError, Status, get_status_names
from jaxglm.execution.batch import BatchedInputs
from jaxglm.execution.problem import Problem, build_problem
from jaxglm.families import Family, NegativeBinomial
from jaxglm.linalg.basis import compute_orthonormal_basis
from jaxglm.model.estimates import Estimates
from jaxglm.model.likelihood import FlatObservations, compute_log_likelihoods
from jaxglm.model.specification import Model, is_fractional
from jaxglm.recovery.result import BatchOutput
from jaxglm.rowwise.evaluation import evaluate_rows
from jaxglm.runtime.padding import pad_zeros
from jaxglm.runtime.threads import limit_blas_threads
from jaxglm.solver.likelihood import Parameters

_POISSON_LIMIT_STATUSES: dict[str | None, str] = {"theta": "theta_infinite", "phi": "phi_zero"}


@dataclass(frozen=True)
class BatchFitOptions:
    """The restrictions and adjustments of one batched fit."""

    submodel_basis: np.ndarray | None = None  # (rank, submodel rank), in the coordinates of the collection's basis
    fixed_shapes: np.ndarray | None = None  # one for each model
    cox_reid: bool = False


class ModelCollection(ABC):
    """Models that share the family and the design columns of `template`, one for each of `keys`.

    Each chunk of data is validated when a fit reads it, so `data_statuses`, `has_missing_values` and
    `response_means` are valid only after the first call of `fit`.
    """

    def __init__(self, template: Model, keys: pd.Index) -> None:
        self.template, self.keys = template, keys.copy(deep=True)
        design, is_used = template.observations.design, template.weights > 0
        X = design.to_dense()
        with limit_blas_threads(*X.shape):
            self.basis = compute_orthonormal_basis(X if is_used.all() else X[is_used], design.predictor_splits)
            self.columns = (X @ self.basis.transform).T  # the design in `basis`, (rank, rows)
        self.given_alphas = _read_given_alphas(template.family, keys)
        self.data_statuses = np.full(len(keys), "", object)  # why a model's data cannot be fitted, or ""
        self.has_missing_values = np.zeros(len(keys), bool)
        self.nobs, self.response_means = np.zeros(len(keys)), np.zeros(len(keys))

    @property
    def supports_cox_reid(self) -> bool:
        """Whether the Cox-Reid adjustment applies to the family."""
        return self.template.family.estimates_shape and self.template.family.has_expected_information

    def fit(self, options: BatchFitOptions) -> Estimates:
        """Fit every model. A model whose data cannot be fitted is marked as stalled, which masks its estimates."""
        columns, submodel_basis = self.columns, options.submodel_basis
        if submodel_basis is not None and not self.basis.predictor_splits:  # otherwise see `_build_shared_problem`
            columns = submodel_basis.T @ columns
        batch = self._solve_models(options, columns)
        batch.output.status[self.data_statuses != ""] = Status.STALLED
        family = self.template.family if self.given_alphas is None else self.build_family(self.given_alphas)
        full_rank = self.basis.rank if submodel_basis is None else submodel_basis.shape[1]
        return Estimates(family, self.basis, batch, self.nobs, full_rank)

    @abstractmethod
    def _solve_models(self, options: BatchFitOptions, columns: np.ndarray) -> BatchOutput:
        """Solve every model on the design `columns`, (rank, rows), and return the outputs in the order of `keys`."""

    @abstractmethod
    def iterate_observations(self) -> Iterator[FlatObservations]:
        """Yield the observations of all the models, in blocks of whole models."""

    @abstractmethod
    def build_member_model(self, index: int, family: Family) -> Model:
        """Return the model at `index`, with `family`, for a single fit."""

    def compute_statuses(self, estimates: Estimates) -> np.ndarray:
        """Return the status name of each model: the first that applies, in order of severity, or "ok"."""
        output = estimates.output
        cases = [
            (self.data_statuses != "", self.data_statuses),
            (self.nobs <= self.basis.rank, "too_few_rows"),
            (output.status != Status.OK, get_status_names(output.status)),
            (np.equal(output.shape, 0), _POISSON_LIMIT_STATUSES.get(self.template.family.shape_name, "")),
            (self.has_missing_values, "missing_values"),
        ]
        conditions, names = zip(*cases, strict=True)
        return np.select(conditions, names, "ok")

    def evaluate_log_likelihoods(self, estimates: Estimates) -> np.ndarray:
        """Return each model's log-likelihood, as `glm` reports it. This takes another pass over the responses."""
        family, shapes = self.template.family, np.asarray(estimates.shapes)

        def evaluate_saturated(block: FlatObservations, dispersions: np.ndarray) -> np.ndarray:
            row_family = self.build_family(shapes[block.model_indices]) if shapes.ndim else family
            saturated = evaluate_rows(row_family, block.y, 0, block.trials, dispersions[block.model_indices]).saturated
            if family.shape_name is None:
                return np.where(is_fractional(family, block.y, block.trials), np.nan, saturated)
            return saturated

        return compute_log_likelihoods(family, estimates.deviances, self.iterate_observations(), evaluate_saturated)

    def build_family(self, alphas: np.ndarray | float) -> Family:
        """Return the template's family, with 1 / theta fixed at `alphas` if it is the negative binomial."""
        family = self.template.family
        return family.replace(alpha=alphas) if isinstance(family, NegativeBinomial) else family

    def _build_shared_problem(
        self, options: BatchFitOptions, columns: np.ndarray, offset: np.ndarray, padded_shape: tuple[int, int]
    ) -> Problem:
        """Return the fields that all the models share. Each chunk supplies its responses, weights and starts."""
        family = self.template.family if self.given_alphas is None else self.build_family(1.0)
        splits, submodel_basis, column_count = self.basis.predictor_splits, options.submodel_basis, padded_shape[1]
        problem = build_problem(family, columns, np.zeros(0), np.zeros(0), offset, padded_shape, splits)
        if splits and submodel_basis is not None:
            # A submodel's coordinates may mix the predictors, so they cannot be multiplied into `columns`.
            problem = problem._replace(
                transform=pad_zeros(submodel_basis, column_count, column_count),
                fixed_mask=np.arange(column_count) >= submodel_basis.shape[1],
            )
        return problem._replace(
            options=problem.options._replace(is_shape_fixed=options.fixed_shapes is not None),
            cox_reid=options.cox_reid or None,
            float32=self.template.float32 or None,
        )

    def _build_parameter_inputs(self, problem: Problem, options: BatchFitOptions, indices: np.ndarray) -> BatchedInputs:
        """Return the cold starts of the models at `indices`, and their family if theta is given."""
        model_count, shapes = len(indices), None
        if problem.family.estimates_shape:
            shapes = np.full(model_count, np.nan) if options.fixed_shapes is None else options.fixed_shapes[indices]
        start = Parameters(np.zeros((model_count, len(problem.fixed_mask))), shapes, np.ones(model_count))
        inputs = BatchedInputs(start=start)
        if self.given_alphas is not None:
            inputs["family"] = self.build_family(self.given_alphas[indices])
        return inputs

    def _validate_chunk(
        self, indices: np.ndarray, y: np.ndarray, weights: np.ndarray, has_invalid_values: np.ndarray | bool = False
    ) -> None:
        """Set `data_statuses` and `response_means` at `indices` from `y` and `weights`, both (models, rows).

        The data of a model that cannot be fitted are overwritten with placeholders, on which the solver converges.
        """
        family, total_weights = self.template.family, np.einsum("ij->i", weights)
        (min_mean, max_mean), has_rows = family.mean_range, total_weights > 0

        def has_no_row_where(condition: np.ndarray) -> np.ndarray:
            return np.einsum("ij,ij->i", weights, condition) == 0  # `any` is slow along a short axis

        statuses = np.full(len(indices), "", object)
        if "zero" in family.predictor_links:
            statuses[has_no_row_where(y == 0)] = "no_zeros"
        if max_mean < np.inf:
            statuses[has_no_row_where(y < max_mean)] = "all_one"
        statuses[has_no_row_where(y > min_mean)] = "all_zero"
        statuses[~has_rows] = "too_few_rows"
        statuses[has_invalid_values] = "invalid_values"
        self.data_statuses[indices] = statuses
        self.response_means[indices] = np.einsum("ij,ij->i", weights, y) / np.where(has_rows, total_weights, np.nan)
        is_unfittable, row_indices = statuses != "", np.arange(y.shape[1])
        min_count = int(family.response_kind == "positive count")
        y[is_unfittable] = 0.5 if family.supports_irls else row_indices % 4 + min_count
        weights[is_unfittable] = np.maximum(weights[is_unfittable], row_indices == 0)


def _read_given_alphas(family: Family, keys: pd.Index) -> np.ndarray | None:
    """Return 1 / theta for each of `keys`, or None unless `family` gives theta. A Series is aligned with `keys`."""
    if not isinstance(family, NegativeBinomial) or family.estimates_shape:
        if np.ndim(family.shape):
            raise DataError(
                f"{family.shape_name} must be a scalar, got shape {np.shape(family.shape)}. "
                "Only NegativeBinomial(theta=) takes a value for each model."
            )
        return None
    alphas = np.array(family.alpha.reindex(keys) if isinstance(family.alpha, pd.Series) else family.alpha, float)
    if alphas.shape not in ((), (len(keys),)) or not (np.isfinite(alphas) & (alphas >= 0)).all():
        raise DataError(
            f"theta must be one positive number, or one for each of the {len(keys):,} models. "
            "A Series is matched by key, and must have every key."
        )
    return np.broadcast_to(alphas, len(keys))
