"""Weighted sums over fitted rows of the mean and of its derivative, with their gradients in the coefficients."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxglm import tuning
from jaxglm.design import CounterfactualRows
from jaxglm.design.columns import Column, as_numbers
from jaxglm.design.counterfactual import Predictor
from jaxglm.errors import format_list
from jaxglm.families.links import SATURATED_ETA
from jaxglm.inference.prediction_rows import (
    complete_eta,
    describe_mean_range,
    evaluate_linear_predictors,
    mask_out_of_range,
)
from jaxglm.model import Estimate
from jaxglm.rowwise.evaluation import MeanDerivatives, differentiate_means


class WeightedSums(NamedTuple):
    """Sums over rows, with their gradients in the coefficients."""

    table: np.ndarray  # (sums, 1 + coefficients): each value, then its gradient
    reasons: set[str]  # why values are not finite, other than coefficients without an estimate


@dataclass(frozen=True, eq=False)
class WeightedRows:
    """A subset of the fitted rows, with their linear predictors and their weights in an average."""

    estimate: Estimate
    rows: CounterfactualRows
    eta: np.ndarray  # (linear predictors, rows)
    weights: np.ndarray

    @classmethod
    def from_indices(
        cls, estimate: Estimate, all_rows: CounterfactualRows, indices: np.ndarray, total_weight: float
    ) -> WeightedRows:
        """Take the rows at `indices`, weighted by their observation counts divided by `total_weight`."""
        eta = np.atleast_2d(estimate.eta)[:, indices]
        return cls(
            estimate, all_rows.take_rows(indices), eta, estimate.model.observation_counts[indices] / total_weight
        )

    @cached_property
    def _linear_predictor_indices(self) -> np.ndarray:
        """The index of the linear predictor of each coefficient."""
        design = self.rows.design
        return np.searchsorted(design.predictor_splits, np.arange(design.shape[1]), "right")

    @cached_property
    def _derivatives(self) -> MeanDerivatives:
        return differentiate_means(self.estimate.family, self.eta, order=2)

    @cached_property
    def _is_saturated(self) -> np.ndarray:
        """The mask of separated entries of `eta`, where d mean / d eta vanishes faster than any slope diverges."""
        mean, gradient, _ = self._derivatives
        is_separated = (np.abs(self.eta) > SATURATED_ETA / 2).any(axis=0) & (self.estimate.separation is not None)
        return is_separated & (np.abs(gradient) <= np.exp(-SATURATED_ETA / 2) * (1 + np.abs(mean)))

    def _gather_gradients(self, gradients: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
        """Reduce `gradients`, (linear predictors, sums, columns), to the linear predictor of each column."""
        return gradients[self._linear_predictor_indices[column_indices], :, np.arange(len(column_indices))].T

    def sum_slopes(self, predictor: Predictor) -> WeightedSums:
        """Sum the derivative of the mean in a numeric `predictor`, by the chain rule through eta."""
        _, gradient, hessian = self._derivatives
        block, indices = self.rows.differentiate(predictor), predictor.column_indices
        # The estimability tolerance applies to rows in the units of the design, so rescale the derivatives to them.
        values = as_numbers(self.rows.columns[predictor.name])
        scale = np.abs(values).max(initial=0, where=np.isfinite(values)) or 1.0
        all_indices = np.arange(len(self.estimate.coef))
        table = np.empty((1, 1 + len(all_indices)))
        with np.errstate(invalid="ignore"):
            eta_slopes = evaluate_linear_predictors(self.estimate, scale * block.matrix, indices) / scale + block.offset
            eta_slopes[self._is_saturated & ~np.isfinite(eta_slopes)] = 0
            if block.nonfinite_variables:
                block.matrix[self._is_saturated.all(axis=0)] = 0
            table[0, 0] = (gradient * eta_slopes).sum(axis=0) @ self.weights
            hessian_products = np.einsum("kli,li->ki", hessian, eta_slopes * self.weights)
            table[:, 1:] = self._gather_gradients((hessian_products @ self.rows.matrix)[:, None], all_indices)
            table[:, 1 + indices] += self._gather_gradients((gradient * self.weights @ block.matrix)[:, None], indices)
        reasons = {f"{label} has no finite derivative in some rows" for label in block.nonfinite_variables}
        return WeightedSums(table, reasons)

    def sum_means(self, predictor: Predictor, values: Column) -> WeightedSums:
        """Sum the mean with `predictor` set to each of `values`.

        The predictor's design columns are evaluated once per group of rows in which they are equal, so a spline with
        many columns costs values * (rows + groups * columns), not values * rows * columns.
        """
        estimate, indices = self.estimate, predictor.column_indices
        fixed_indices = np.setdiff1d(np.arange(len(estimate.coef)), indices, assume_unique=True)
        fixed_matrix = self.rows.matrix[:, fixed_indices]
        groups = self.rows.group_rows(predictor)
        membership = sparse.csr_array((np.ones(len(groups)), groups, np.arange(len(groups) + 1)))
        tables, reasons = [], set()
        for eta, group_matrices, undefined_variables in self._generate_etas(predictor, values, groups):
            eta, is_out_of_range = mask_out_of_range(estimate, complete_eta(estimate, eta.reshape(len(eta), -1)))
            mean, gradient, _ = differentiate_means(estimate.family, eta, order=1)
            value_count = len(group_matrices)
            table = np.empty((value_count, 1 + len(estimate.coef)))
            with np.errstate(invalid="ignore"):
                table[:, 0] = mean.reshape(value_count, -1) @ self.weights
                row_gradients = gradient.reshape(-1, value_count, len(groups)) * self.weights
                table[:, 1 + fixed_indices] = self._gather_gradients(row_gradients @ fixed_matrix, fixed_indices)
                group_gradients = np.array([row_gradient @ membership for row_gradient in row_gradients])
                products = (group_gradients[:, :, None] @ group_matrices)[:, :, 0]
                table[:, 1 + indices] = self._gather_gradients(products, indices)
            tables.append(table)
            if undefined_variables:
                reasons.add(f"{format_list(undefined_variables)} is undefined or has an unseen level in some rows")
            if is_out_of_range.any():
                reasons.add(f"some predictions are {describe_mean_range(estimate.family)}")
        return WeightedSums(np.concatenate(tables), reasons)

    def _generate_etas(
        self, predictor: Predictor, values: Column, groups: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, list[str]]]:
        """Yield the counterfactual linear predictors for each block of `values`.

        Each item holds eta, (linear predictors, values, rows); the design columns of `predictor`,
        (values, groups, columns); and the names of the variables that are not finite. Eta is the sum of a term per
        row, evaluated at the predictor's columns in the representative row of its group, and a change per group.
        """
        estimate, indices, row_count = self.estimate, predictor.column_indices, len(groups)
        representatives = np.empty(groups.max() + 1, np.intp)
        representatives[groups] = np.arange(row_count)
        finite_rows = np.flatnonzero((np.abs(self.eta) < SATURATED_ETA / 2).all(axis=0))
        representatives[groups[finite_rows]] = finite_rows  # these keep both summands finite under separation
        group_rows, base_matrix = self.rows.take_rows(representatives), self.rows.matrix.copy(order="F")
        base_columns = base_matrix[np.ix_(representatives, indices)]
        base_matrix[:, indices] = base_columns[groups]
        base_eta = evaluate_linear_predictors(estimate, base_matrix)[:, None]
        fixed_offset = self.rows.compute_fixed_offset(predictor)[:, None]
        block_size = max(tuning.AVERAGE_BLOCK_ELEMENTS // max(row_count, base_columns.size), 1)
        for start in range(0, len(values), block_size):
            block = group_rows.evaluate_at(predictor, values[start : start + block_size])
            matrices = block.matrix.reshape(-1, *base_columns.shape)
            shape = len(base_eta), len(matrices), len(representatives)
            differences = (matrices - base_columns).reshape(block.matrix.shape)
            changes = evaluate_linear_predictors(estimate, differences, indices).reshape(shape).take(groups, axis=2)
            with np.errstate(invalid="ignore"):
                eta = base_eta + changes
            if not np.isfinite(base_eta).all():  # two non-finite summands can cancel, so evaluate those rows directly
                is_ambiguous = (~np.isfinite(base_eta) & ~np.isfinite(changes)).any(axis=0)
                for index in np.flatnonzero(is_ambiguous.any(axis=1)):
                    matrix = base_matrix[is_ambiguous[index]]
                    matrix[:, indices] = matrices[index, groups[is_ambiguous[index]]]
                    eta[:, index, is_ambiguous[index]] = evaluate_linear_predictors(estimate, matrix)
            with np.errstate(invalid="ignore"):
                eta += fixed_offset + block.offset.reshape(shape).take(groups, axis=2)
            yield eta, matrices, block.nonfinite_variables
