"""Conversion of a `Model` and its design matrix to the `Problem` that the executors solve."""

import numpy as np

from jaxglm import tuning
from jaxglm.execution.blocked_design import BlockedDesign
from jaxglm.execution.problem import Problem, build_problem, find_unique_responses
from jaxglm.execution.sources import DenseSource
from jaxglm.model.specification import Model
from jaxglm.runtime.padding import select_single_shape
from jaxglm.solver.loop import create_cold_start

type DesignMatrix = np.ndarray | BlockedDesign  # (n, rank); a large one is read in blocks and never formed


def build_model_problem(
    model: Model, Z: np.ndarray, padded_shape: tuple[int, int], predictor_splits: tuple[int, ...] = ()
) -> Problem:
    """Return the in-memory problem of `model` with design `Z`, padded to `padded_shape`."""
    problem = build_problem(model.family, Z.T, model.y, model.weights, model.offset, padded_shape, predictor_splits)
    return problem._replace(float32=model.float32 or None)


def build_single_problem(
    model: Model, Z: DesignMatrix, predictor_splits: tuple[int, ...] = (), like: DesignMatrix | None = None
) -> Problem:
    """Return the problem of a single fit of `model` with design `Z`.

    It has the design form and the padded shape that suit `like`, by default `Z`, so that both share a compiled program.
    """
    like = Z if like is None else like
    if isinstance(Z, np.ndarray) and isinstance(like, np.ndarray):
        problem = build_model_problem(model, Z, select_single_shape(*like.shape), predictor_splits)
        if len(Z) <= tuning.MAX_SMALL_ROWS:
            return problem
        return problem._replace(unique_responses=find_unique_responses(model.family, problem.y))
    design = BlockedDesign.from_source(DenseSource(Z)) if isinstance(Z, np.ndarray) else Z
    start, fixed_mask = create_cold_start(model.family, Z.shape[1], float), np.zeros(Z.shape[1], bool)
    return Problem(
        model.family, design, model.y, model.weights, model.offset, start, fixed_mask, float32=model.float32 or None
    )
