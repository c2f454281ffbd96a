"""One model for each column of a response matrix."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, override

import numpy as np

from jaxglm import tuning
from jaxglm.design import Response
from jaxglm.errors import DataError, format_list
from jaxglm.execution.batch import BatchedInputs, with_column_products
from jaxglm.execution.problem import Detail, Problem, UniqueResponses
from jaxglm.families import Family
from jaxglm.model.collection.base import BatchFitOptions, ModelCollection
from jaxglm.model.collection.columns import ColumnReader
from jaxglm.model.likelihood import FlatObservations
from jaxglm.model.specification import Model, is_outside_support, specify_model
from jaxglm.recovery.batch import fit_batch
from jaxglm.recovery.result import BatchOutput
from jaxglm.runtime.padding import pad_zeros, select_tight_shape


class _ResponseChunk(NamedTuple):
    """The data of consecutive models, with the models on the first axis and the rows on the last."""

    y: np.ndarray
    prior_weights: np.ndarray  # zero where an element is missing or invalid
    model_offsets: np.ndarray | None  # None if the template's offset applies to every model
    is_missing: np.ndarray
    is_invalid: np.ndarray


class ResponseCollection(ModelCollection):
    """A model for each column of `Y`. `option_matrices` holds the weights, offset or exposure of the shape of `Y`."""

    def __init__(self, template: Model, Y: ColumnReader, option_matrices: dict[str, ColumnReader]) -> None:
        super().__init__(template, Y.keys)
        for name, matrix in option_matrices.items():
            if len(matrix) != len(Y) or not (matrix.keys.equals(Y.keys) or np.array_equal(matrix.keys, range(len(Y)))):
                raise DataError(
                    f"{name}= must have one value for each row, or the same columns as Y, in the same order. "
                    f"Its columns are {format_list(matrix.keys)}, and those of Y are {format_list(Y.keys)}."
                )
        self._Y, self._option_matrices = Y, option_matrices
        for matrix in (Y, *option_matrices.values()):
            matrix.retain_matrix()

    def _read_chunk(self, start: int, stop: int) -> _ResponseChunk:
        """Read the data of models `start:stop`, and mask the elements that cannot be used."""
        template, y = self.template, self._Y.read_verified(start, stop)
        options = {name: matrix.read_verified(start, stop) for name, matrix in self._option_matrices.items()}
        with np.errstate(divide="ignore", invalid="ignore"):
            added_offset = options.get("offset", 0) + np.log(options.get("exposure", 1))
            weights = template.prior_weights * options.get("weights", 1)
            is_missing = np.isnan(sum(options.values(), y))
            is_unexposed = (added_offset == -np.inf) & (y == 0)  # has likelihood 1, so it is dropped and not invalid
            is_finite = np.isfinite(y + (added_offset + weights))
            is_invalid = is_outside_support(template.family, y) | ~is_finite | (weights < 0)
        is_invalid &= ~(is_missing | is_unexposed)
        if (is_masked := is_missing | is_invalid | is_unexposed).any():
            y[is_masked], weights = 1, np.where(is_masked, 0, weights)
            added_offset = np.where(np.isfinite(added_offset), added_offset, 0)
        offsets = None
        if np.ndim(added_offset):  # it applies to the first linear predictor
            offsets = np.repeat(template.offset[None], len(y), axis=0)
            (offsets[:, 0] if self.basis.predictor_splits else offsets)[...] += added_offset
        return _ResponseChunk(y, np.broadcast_to(weights, y.shape), offsets, is_missing, is_invalid)

    def _build_inputs(self, problem: Problem, options: BatchFitOptions, start: int, stop: int) -> BatchedInputs:
        """Read, validate and pad the data of models `start:stop`."""
        chunk, frequencies = self._read_chunk(start, stop), self.template.frequencies
        indices, weights, row_count = np.arange(start, stop), chunk.prior_weights * frequencies, len(problem.y)
        self.nobs[indices] = np.einsum("ij,j->i", chunk.prior_weights > 0, frequencies)
        self.has_missing_values[indices] = chunk.is_missing.any(axis=1)
        self._validate_chunk(indices, chunk.y, weights, chunk.is_invalid.any(axis=1))
        inputs = BatchedInputs(y=pad_zeros(chunk.y, row_count), weights=pad_zeros(weights, row_count))
        inputs |= self._build_parameter_inputs(problem, options, indices)
        if chunk.model_offsets is not None:
            inputs["offset"] = pad_zeros(chunk.model_offsets, row_count)
        return inputs

    @override
    def _solve_models(self, options: BatchFitOptions, columns: np.ndarray) -> BatchOutput:
        padded_shape = select_tight_shape(len(self.template.y), self.basis.rank)
        problem = with_column_products(self._build_shared_problem(options, columns, self.template.offset, padded_shape))
        # With far fewer possible counts than rows, the shape's special functions are evaluated once for each count.
        if problem.family.estimates_shape and (bound := self._Y.find_count_bound(padded_shape[0] // 3)):
            problem = problem._replace(unique_responses=UniqueResponses(np.arange(float(bound))))

        def build_chunk(start: int, stop: int) -> partial[BatchedInputs]:
            return partial(self._build_inputs, problem, options, start, stop)

        return fit_batch(problem, len(self.keys), build_chunk, Detail.COVARIANCE, "models")

    @override
    def iterate_observations(self) -> Iterator[FlatObservations]:
        models_per_block = max(tuning.RESPONSE_BLOCK_ELEMENTS // len(self.template.y), 1)
        for start in range(0, len(self.keys), models_per_block):
            stop = min(start + models_per_block, len(self.keys))
            y, weights, *_ = self._read_chunk(start, stop)
            model_indices = np.arange(start, stop)[:, None]
            arrays = np.broadcast_arrays(model_indices, y, weights, weights, self.template.frequencies)
            yield FlatObservations._make(array.ravel() for array in arrays)

    @override
    def build_member_model(self, index: int, family: Family) -> Model:
        _, (weights,), offsets, (is_missing,), (is_invalid,) = self._read_chunk(index, index + 1)
        observations, name = self.template.observations, str(self.keys[index])
        if is_invalid.any():
            raise DataError(
                f"{name!r} has a response, weight or offset that is invalid for the {family.name} family, in rows "
                f"{format_list(observations.labels[is_invalid])}. If these are missing-value codes, set them to NaN."
            )
        has_weights = "weights" in self._option_matrices or (weights != self.template.prior_weights)[~is_missing].any()
        observations = replace(
            observations,
            formula=f"{name} {observations.formula}",
            response=Response(name, self._Y.read_verified(index, index + 1)[0], None),
            weights=weights if has_weights else observations.weights,
            offset=observations.offset if offsets is None else offsets[0],
            encoding_state=observations.encoding_state.mark_offsets_as_values(
                self._option_matrices.keys() - {"weights"}
            ),
        )
        dropped_counts = Counter(observations.dropped_counts) + Counter({"missing values": int(is_missing.sum())})
        return specify_model(observations.take_rows(np.flatnonzero(~is_missing), dropped_counts), family)
