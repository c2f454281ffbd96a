"""One model for each group of rows. Groups of similar size share a compiled shape."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise, starmap
from typing import cast, override

import jax
import numpy as np
import pandas as pd

from jaxglm import tuning
from jaxglm.arrays import allocate_aligned, is_broadcast, take_rows
from jaxglm.design import ColumnLike, Observations
from jaxglm.errors import DataError, DataWarning, emit_warning, format_list
from jaxglm.execution.batch import BatchedInputs, BatchTask
from jaxglm.execution.problem import Detail, Problem
from jaxglm.families import Family
from jaxglm.linalg.operators import ColumnMajorOperator, MultiPredictorOperator
from jaxglm.model.collection.base import BatchFitOptions, ModelCollection
from jaxglm.model.likelihood import FlatObservations
from jaxglm.model.specification import Model, specify_model
from jaxglm.recovery.batch import fit_batches
from jaxglm.recovery.result import BatchOutput
from jaxglm.runtime.padding import pad_zeros, round_row_count, select_tight_shape

type GroupingLike = ColumnLike | Sequence[ColumnLike]

_MAX_INSPECTED_ITEMS = 100  # of a list for by=, which may hold a label for every row
_MIN_PADDED_ROWS = 8


def split_grouping_variables(by: GroupingLike, row_count: int) -> list[ColumnLike]:
    """Return the grouping variables in `by`: each a column name, or a label for each of `row_count` rows."""
    if isinstance(by, list | tuple):
        # A list of `row_count` strings or more labels the rows.
        is_name_list = len(by) < row_count and all(isinstance(item, str) for item in by)
        inspected_items = by[:_MAX_INSPECTED_ITEMS]
        if is_name_list or any(pd.api.types.is_list_like(item) and len(item) == row_count for item in inspected_items):
            names = [item for item in by if isinstance(item, str)]
            if not by or len(set(names)) < len(names):
                raise ValueError(f"by= must name at least one column, and each only once, got {names}.")
            return list(by)
    return [cast(ColumnLike, by)]


def _build_key_names(variables: list[ColumnLike]) -> list[str]:
    """Return a distinct name for each variable: its name or "group", with its index appended if that is repeated."""
    given_names = [variable if isinstance(variable, str) else getattr(variable, "name", None) for variable in variables]
    names = [name if isinstance(name, str) and name else "group" for name in given_names]
    return [
        name if names.count(name) == 1 or isinstance(variable, str) else f"{name}_{index}"
        for index, (name, variable) in enumerate(zip(names, variables, strict=True))
    ]


def _encode_groups(observations: Observations, variables: list[ColumnLike]) -> tuple[np.ndarray, pd.Index]:
    """Return the group code of each input row, which is -1 if a label is missing, and the sorted group keys."""
    codes, levels = zip(
        *(observations.read_grouping(variable, "by", includes_dropped_rows=True) for variable in variables), strict=True
    )
    names = _build_key_names(variables)
    if len(names) == 1:
        return codes[0], levels[0].rename(names[0])
    is_labelled, joint_codes = np.all(np.array(codes) >= 0, axis=0), np.full(observations.input_row_count, -1)
    joint_codes[is_labelled], keys = pd.MultiIndex(levels, codes)[is_labelled].factorize(sort=True)
    return joint_codes, keys.set_names(names)


def _select_padded_sizes(sizes: np.ndarray) -> np.ndarray:
    """Return the padded row count of each group.

    There is a size class for each power of two, which is merged into the next one if that adds little padding.
    """
    padded_sizes = 1 << np.ceil(np.log2(np.maximum(sizes, _MIN_PADDED_ROWS))).astype(int)
    for size, next_size in pairwise(np.unique(padded_sizes)):
        is_in_class = padded_sizes == size
        if is_in_class.sum() * (next_size - size) < tuning.MAX_GROUP_PADDING_ROWS:
            padded_sizes[is_in_class] = next_size
    for size in np.unique(padded_sizes):
        is_in_class = padded_sizes == size
        padded_sizes[is_in_class] = round_row_count(int(sizes[is_in_class].max()), min_row_count=_MIN_PADDED_ROWS)
    return padded_sizes


class GroupCollection(ModelCollection):
    """A model for each group of the rows of `template`.

    Factor levels and spline bases come from all the rows, so a coefficient has the same meaning in every group.
    """

    def __init__(self, template: Model, variables: list[ColumnLike]) -> None:
        observations = template.observations
        input_codes, keys = _encode_groups(observations, variables)
        if not len(keys):
            raise DataError("by= is missing in every row.")
        super().__init__(template, keys)
        self._codes = (
            input_codes if len(observations.row_indices) == len(input_codes) else input_codes[observations.row_indices]
        )
        # Bin 0 holds the rows without a group. NumPy sorts a short integer type in linear time.
        bins, bin_count = (self._codes + 1).astype(np.min_scalar_type(len(keys))), len(keys) + 1
        self._sorted_rows = np.argsort(bins, kind="stable")
        bin_ends = np.searchsorted(bins.take(self._sorted_rows), np.arange(bin_count, dtype=bins.dtype), "right")
        if bin_ends[0]:
            ungrouped_labels = format_list(observations.labels[self._sorted_rows[: bin_ends[0]]])
            emit_warning(f"by= is missing in rows {ungrouped_labels}, which no model uses.", DataWarning)
        self._group_starts, self._group_sizes = bin_ends[:-1], np.diff(bin_ends)
        dropped_codes = (
            np.delete(input_codes, observations.row_indices) if observations.dropped_counts else input_codes[:0]
        )
        self._dropped_row_counts = np.bincount(dropped_codes + 1, minlength=bin_count)[1:]
        self.has_missing_values = self._dropped_row_counts > 0
        counts = template.observation_counts
        self.nobs = self._group_sizes * counts[0] if is_broadcast(counts) else np.bincount(bins, counts, bin_count)[1:]

    def _build_inputs(
        self, problem: Problem, options: BatchFitOptions, design_rows: np.ndarray, indices: np.ndarray
    ) -> BatchedInputs:
        """Gather and validate the rows of the groups at `indices`. `design_rows` is (rows, padded columns)."""
        template, splits = self.template, self.basis.predictor_splits
        positions, sizes = np.arange(len(problem.y)), self._group_sizes[indices, None]
        # A short group is padded with its last row, at weight zero.
        sorted_positions = np.minimum(positions, sizes - 1)
        sorted_positions += self._group_starts[indices, None]
        rows = self._sorted_rows.take(sorted_positions, mode="clip")
        y, weights = take_rows(template.y, rows), np.less(positions, sizes, out=allocate_aligned(rows.shape))
        weights *= template.weights[0] if is_broadcast(template.weights) else template.weights[rows]
        self._validate_chunk(indices, y, weights)
        columns = take_rows(design_rows, rows).swapaxes(1, 2)
        design = MultiPredictorOperator(columns, splits) if splits else ColumnMajorOperator(columns)
        inputs = BatchedInputs(design=design, y=y, weights=weights)
        inputs |= self._build_parameter_inputs(problem, options, indices)
        if template.observations.offset is not None:
            inputs["offset"] = np.moveaxis(template.offset[..., rows], -2, 0)
        return inputs

    @override
    def _solve_models(self, options: BatchFitOptions, columns: np.ndarray) -> BatchOutput:
        column_count, padded_sizes = select_tight_shape(1, self.basis.rank)[1], _select_padded_sizes(self._group_sizes)
        design_rows, empty_offset = (
            np.ascontiguousarray(pad_zeros(columns.T, column_count)),
            self.template.offset[..., :0],
        )

        def build_task(row_count: int, indices: np.ndarray) -> BatchTask:
            problem = self._build_shared_problem(options, columns[:, :0], empty_offset, (row_count, column_count))

            def build_chunk(start: int, stop: int) -> partial[BatchedInputs]:
                return partial(self._build_inputs, problem, options, design_rows, indices[start:stop])

            return BatchTask(problem._replace(design=None), len(indices), build_chunk, row_count * column_count)

        # Descending size balances the load: otherwise one thread would finish the largest group alone.
        indices_by_size = {int(size): np.flatnonzero(padded_sizes == size) for size in np.unique(padded_sizes)[::-1]}
        batches = fit_batches(list(starmap(build_task, indices_by_size.items())), Detail.COVARIANCE, "models")
        key_order = np.argsort(np.concatenate(list(indices_by_size.values())))
        output = jax.tree.map(lambda *arrays: np.concatenate(arrays)[key_order], *(batch.output for batch in batches))
        separations = {
            int(indices[position]): separation
            for indices, batch in zip(indices_by_size.values(), batches, strict=True)
            for position, separation in batch.separations.items()
        }
        return BatchOutput(output, separations)

    @override
    def iterate_observations(self) -> Iterator[FlatObservations]:
        template, model_indices = self.template, np.maximum(self._codes, 0)
        prior_weights = template.prior_weights * (self._codes >= 0)  # ungrouped rows go to model 0, at weight zero
        yield FlatObservations(model_indices, template.y, prior_weights, template.trials, template.frequencies)

    @override
    def build_member_model(self, index: int, family: Family) -> Model:
        start = self._group_starts[index]
        rows = self._sorted_rows[start : start + self._group_sizes[index]]
        dropped_counts = {"missing values": int(self._dropped_row_counts[index])}
        return specify_model(self.template.observations.take_rows(rows, dropped_counts), family)
