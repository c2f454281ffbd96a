"""Batches of refits of one estimate under constraints: within subspaces, or with one parameter fixed."""

from collections.abc import Sequence

import numpy as np
from jax import tree

from jaxglm.execution.batch import BatchedInputs, with_column_products
from jaxglm.execution.problem import Detail, Problem
from jaxglm.model.estimate import Estimate
from jaxglm.model.estimates import Estimates
from jaxglm.model.refit import build_estimates, build_refit_problem
from jaxglm.recovery.batch import fit_batch
from jaxglm.runtime.padding import pad_zeros
from jaxglm.solver.likelihood import Parameters


class ConstrainedRefitter:
    """Refits that share one prepared problem. Without `refits_shape`, a GLM's shape stays at its estimate.

    The coordinates of a result are those of its subspace or rotation.
    """

    def __init__(self, estimate: Estimate, refits_shape: bool) -> None:
        problem = with_column_products(build_refit_problem(estimate))
        if not refits_shape and estimate.family.has_expected_information:
            problem = problem._replace(
                family=estimate.family, unique_responses=None, start=Parameters(problem.start.coef)
            )
        self._estimate, self._problem, self._column_count = estimate, problem, len(problem.fixed_mask)

    def refit_subspaces(self, spans: Sequence[np.ndarray]) -> Estimates:
        """Refit within each subspace of the coordinates in `spans`, given by orthonormal columns."""
        estimate, column_count = self._estimate, self._column_count
        # Each starts from the projection of the estimate on its subspace, in the metric of the information.
        information = np.linalg.pinv(estimate.covariance, hermitian=True)
        starts = [
            np.linalg.lstsq(span.T @ information @ span, span.T @ information @ estimate.coordinates)[0]
            for span in spans
        ]
        inputs: BatchedInputs = {
            "transform": np.stack([pad_zeros(span, column_count, column_count) for span in spans]),
            "fixed_mask": np.arange(column_count) >= np.array([[span.shape[1]] for span in spans]),
            "start": self._build_start(np.stack([pad_zeros(start, column_count) for start in starts])),
        }
        return self._refit(self._problem, inputs, len(spans), Detail.DEVIANCE)

    def refit_with_first_fixed(self, rotations: np.ndarray, starts: np.ndarray) -> Estimates:
        """Refit in each of `rotations` of the coordinates, with the first coordinate fixed at that of `starts`."""
        column_count = self._column_count
        problem = self._problem._replace(fixed_mask=self._problem.fixed_mask | (np.arange(column_count) == 0))
        inputs: BatchedInputs = {
            "transform": pad_zeros(rotations, column_count, column_count),
            "start": self._build_start(pad_zeros(starts, column_count)),
        }
        return self._refit(problem, inputs, len(starts), Detail.DEVIANCE)

    def refit_at_shapes(self, shapes: np.ndarray) -> Estimates:
        """Refit the coefficients with the shape fixed at each of `shapes`."""
        problem = self._problem._replace(options=self._problem.options._replace(is_shape_fixed=True))
        start = Parameters(np.tile(problem.start.coef, (len(shapes), 1)), shapes)
        return self._refit(problem, {"start": start}, len(shapes), Detail.POINT)

    def _build_start(self, coordinates: np.ndarray) -> Parameters:
        shape = self._problem.start.shape
        return Parameters(coordinates, None if shape is None else np.full(len(coordinates), shape))

    def _refit(self, problem: Problem, inputs: BatchedInputs, model_count: int, detail: Detail) -> Estimates:
        def build_chunk(start: int, stop: int) -> BatchedInputs:
            return tree.map(lambda values: values[start:stop], inputs)

        batch = fit_batch(problem, model_count, build_chunk, detail, "refits", sends_rows=False)
        return build_estimates(self._estimate, batch)
