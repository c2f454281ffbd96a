"""The recovery policy applied to a batch.

A first pass with a low iteration limit solves most models. The others are retried in separate chunks, so that they do
not delay the rest. The few that fail again go to `recover_fit` one at a time, as a single fit does.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import call, itemgetter

import jax
import numpy as np

from jaxglm import tuning
from jaxglm.errors import Status
from jaxglm.execution.batch import BatchedInputs, BatchExecutor, BatchTask, Chunk, ChunkBuilder, ChunkSolver
from jaxglm.execution.problem import Detail, Problem, SolveOutput
from jaxglm.recovery.multistart import generate_starts, is_improvement, may_have_several_maxima
from jaxglm.recovery.policy import get_retry_options, needs_other_starts, recover_fit
from jaxglm.recovery.result import BatchOutput
from jaxglm.recovery.separation import (
    Separation,
    compute_recession_signs,
    find_separation,
    has_exact_separation_test,
    remove_separation,
)
from jaxglm.runtime.progress import show_progress
from jaxglm.runtime.threads import map_parallel
from jaxglm.solver.likelihood import Parameters
from jaxglm.solver.loop import SolverOptions

type _Job = Callable[[], tuple[_BatchRun, Chunk, SolveOutput]]


def fit_batch(
    shared: Problem, model_count: int, build_chunk: ChunkBuilder, detail: Detail, unit: str, sends_rows: bool = True
) -> BatchOutput:
    """Fit the models of the `BatchTask` with these fields. `unit` names the models in the progress bar."""
    return fit_batches([BatchTask(shared, model_count, build_chunk, has_row_inputs=sends_rows)], detail, unit)[0]


def fit_batches(tasks: Sequence[BatchTask], detail: Detail, unit: str) -> list[BatchOutput]:
    """Fit the models of all `tasks` on one thread pool. `unit` names the models in the progress bar."""
    runs = [_BatchRun(task, detail) for task in tasks]

    def run_first_pass() -> Iterator[_Job]:
        """Yield a retry job whenever enough models are pending to fill a chunk, and the remainder at the end."""
        for run, chunk, output in map_parallel(call, (*run.create_first_pass_jobs() for run in runs)):
            advance_progress(run.store_first_pass(chunk, output))
            yield from run.create_retry_jobs(min_model_count=run.chunk_size)
        for run in runs:
            yield from run.create_retry_jobs(min_model_count=1)

    with show_progress(sum(task.model_count for task in tasks), unit) as advance_progress:
        for run, chunk, output in map_parallel(call, run_first_pass()):
            run.store_retry(chunk, output)
            advance_progress(len(chunk.model_indices))
    return [run.build_output() for run in runs]


class _BatchRun:
    """The state of one task: its outputs so far, and the models that are pending a retry."""

    def __init__(self, task: BatchTask, detail: Detail) -> None:
        self._task, self._executor = task, BatchExecutor(task, detail)
        self.chunk_size = self._executor.plan.block_size
        self._pending: list[Chunk] = []
        self._output: SolveOutput | None = None
        self._separations: dict[int, Separation] = {}
        self._separation_cache: dict[bytes, Separation | None] = {}

    def create_first_pass_jobs(self) -> Iterator[_Job]:
        """Yield one job for each chunk, with a low iteration limit and no shape search."""
        task = self._task
        options = task.shared.options._replace(max_iter=tuning.FIRST_PASS_ITER, allow_shape_search=False)
        for start in range(0, task.model_count, step := self._executor.select_models_per_chunk(task.model_count)):
            stop, solver = min(start + step, task.model_count), self._executor.create_solver(task.shared.float32)
            yield partial(self._run_job, solver, options, np.arange(start, stop), task.build_chunk(start, stop))

    def store_first_pass(self, chunk: Chunk, output: SolveOutput) -> int:
        """Store `output`, queue the irregular models of `chunk` for a retry, and return the number of the others."""
        self._store_output(chunk.model_indices, output)
        if len(indices := np.flatnonzero(~output.is_regular)):
            # A model that stopped early only because it needs the shape search has converged, so it is not separated.
            needs_search = (output.status == Status.NOT_CONVERGED) & (output.n_iter < tuning.FIRST_PASS_ITER)
            needs_search &= output.is_well_conditioned
            chunk = _with_warm_starts(chunk, output, needs_search)
            self._pending.append(self._remove_separations(chunk.take(indices), ~needs_search[indices]))
        return len(chunk.model_indices) - len(indices)

    def create_retry_jobs(self, min_model_count: int) -> Iterator[_Job]:
        """Yield jobs for chunks of the pending models, while at least `min_model_count` of them remain."""
        pending_count = sum(len(chunk.model_indices) for chunk in self._pending)
        if pending_count < min_model_count:
            return
        pending = jax.tree.map(lambda *leaves: np.concatenate(leaves), *self._pending)
        step = max(self._executor.select_models_per_chunk(pending_count), min_model_count)
        starts = range(0, pending_count - min_model_count + 1, step)
        self._pending = [pending.take(slice(starts[-1] + step, None))]
        options = get_retry_options(self._task.shared)
        for start in starts:
            solver = self._executor.create_solver(float32=None)  # float32 rounding may have caused the failure
            yield partial(self._run_job, solver, options, *pending.take(slice(start, start + step)))

    def store_retry(self, chunk: Chunk, output: SolveOutput) -> None:
        """Store `output`, and call `recover_fit` for each model of `chunk` that is still not regular."""
        self._store_output(chunk.model_indices, output)
        for index in np.flatnonzero(~output.is_regular):
            recovered = recover_fit(chunk.get_problem(self._task.shared, int(index)))
            self._store_output(chunk.model_indices[index], recovered.output)
            if recovered.separation is not None:
                self._separations[int(chunk.model_indices[index])] = recovered.separation

    def build_output(self) -> BatchOutput:
        """Return the outputs of all models, with each separation reflected in its model's status."""
        assert self._output is not None
        status = self._output.status
        for model_index, separation in self._separations.items():
            status[model_index] = separation.combine_status(status[model_index])
        return BatchOutput(self._output, self._separations, self._executor.plan)

    def _run_job(
        self,
        solver: ChunkSolver,
        options: SolverOptions,
        model_indices: np.ndarray,
        inputs: BatchedInputs | Callable[[], BatchedInputs],
    ) -> tuple[_BatchRun, Chunk, SolveOutput]:
        shared = self._task.shared
        # `fixed_mask` is always batched, so that the first pass and the retries use one compiled program.
        defaults = BatchedInputs(fixed_mask=np.tile(shared.fixed_mask, (len(model_indices), 1)))
        chunk = Chunk(model_indices, defaults | (inputs() if callable(inputs) else inputs))
        output = solver(chunk, options)
        is_cold_start = chunk.inputs.get("start", shared.start).shift_fraction is not None
        if is_cold_start and (shared.family.has_pole or may_have_several_maxima(shared.family)):
            output = self._mark_local_maxima(solver, chunk, output)
        return self, chunk, output

    def _mark_local_maxima(self, solver: ChunkSolver, chunk: Chunk, output: SolveOutput) -> SolveOutput:
        """Mark as stalled each model that `needs_other_starts`, unless a batch of those starts finds nothing better."""
        shared, status = self._task.shared, output.status.copy()
        starts: list[np.ndarray] = []
        start_indices: list[int] = []  # the index in `chunk` of each start's model
        for index in np.flatnonzero(output.is_regular).tolist():
            problem, model_output = chunk.get_problem(shared, index), jax.tree.map(itemgetter(index), output)
            if needs_other_starts(problem, model_output):
                starts += (model_starts := generate_starts(problem, model_output))
                start_indices += [index] * len(model_starts)
                status[index] = Status.OK if model_starts else Status.STALLED
        for offset in range(0, len(starts), self.chunk_size):
            block = slice(offset, offset + self.chunk_size)
            indices = np.array(start_indices[block])
            restarts = chunk.take(indices)
            shape = restarts.inputs["start"].shape
            if shape is not None and not shared.options.is_shape_fixed:
                shape = np.full(len(indices), np.nan)
            restarts.inputs["start"] = Parameters(np.array(starts[block]), shape, np.zeros(len(indices)))
            restarted = solver(restarts, get_retry_options(shared))
            status[indices[is_improvement(restarted.status, restarted.loss, output.loss[indices])]] = Status.STALLED
        return output._replace(status=status)

    def _remove_separations(self, chunk: Chunk, is_candidate: np.ndarray) -> Chunk:
        """Reduce each model with `is_candidate` to its finite part. This overwrites the arrays of `chunk`.

        Under a shared design, the separation depends only on the recession signs and `fixed_mask`, so it is cached.
        """
        shared, inputs, cache = self._task.shared, chunk.inputs.copy(), self._separation_cache
        model_count = len(chunk.model_indices)
        designs = {name: value for name, value in inputs.items() if name in ("design", "transform", "border_column")}
        weights = inputs.setdefault("weights", np.tile(shared.weights, (model_count, 1)))
        if (left_out := inputs.pop("left_out", None)) is not None:
            weights[np.arange(model_count), left_out.row] -= left_out.weight
        signs = compute_recession_signs(shared.family, np.broadcast_to(inputs.get("y", shared.y), weights.shape))
        for index in np.flatnonzero(is_candidate & has_exact_separation_test(shared.family)):
            fixed_mask, has_weight = inputs["fixed_mask"][index], weights[index] > 0
            key = np.where(has_weight, signs[index], 2).tobytes() + fixed_mask.tobytes()
            if designs or key not in cache:
                if len(cache) >= min(tuning.MAX_CACHED_SEPARATIONS, tuning.MAX_SEPARATION_KEY_BYTES // len(key)):
                    cache.clear()
                matrix = shared._replace(**jax.tree.map(itemgetter(index), designs)).get_design_matrix()
                cache[key] = find_separation(matrix[:, ~fixed_mask], signs[index], has_weight)
            if (separation := cache[key]) is not None:
                self._separations[int(chunk.model_indices[index])] = separation
                weights[index], inputs["fixed_mask"][index] = remove_separation(weights[index], fixed_mask, separation)
        return Chunk(chunk.model_indices, inputs)

    def _store_output(self, model_indices: np.ndarray, output: SolveOutput) -> None:
        if self._output is None:
            self._output = jax.tree.map(
                lambda leaf: np.empty((self._task.model_count, *leaf.shape[1:]), leaf.dtype), output
            )
        for destination, values in zip(self._output, output, strict=True):
            if destination is not None:
                destination[model_indices] = values


def _with_warm_starts(chunk: Chunk, output: SolveOutput, mask: np.ndarray) -> Chunk:
    """Return `chunk` with the models in `mask` starting from `output`, if its starts are batched."""
    if "start" not in chunk.inputs or not mask.any():
        return chunk
    coef, shape, shift_fraction = chunk.inputs["start"]
    start = Parameters(
        np.where(mask[:, None], output.coef, coef),
        None if shape is None else np.where(mask, output.shape, shape),
        None if shift_fraction is None else np.where(mask, 0, shift_fraction),
    )
    return chunk._replace(inputs=chunk.inputs | {"start": start})
