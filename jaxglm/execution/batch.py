"""The batch executor: models that differ in a few inputs, solved through `vmap` a chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from operator import itemgetter
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxglm import tuning
from jaxglm.arrays import AnyArray, allocate_aligned
from jaxglm.execution.plan import get_plan_devices, select_batch_plan
from jaxglm.execution.problem import Detail, LeftOut, Problem, SolveOutput, solve_problem
from jaxglm.families import Family
from jaxglm.linalg.operators import ColumnMajorOperator, MultiPredictorOperator
from jaxglm.runtime.batch_sizes import select_chunk_step, select_vmap_width
from jaxglm.runtime.compilation import CompiledFunction, move_to_device
from jaxglm.runtime.devices import Device
from jaxglm.runtime.padding import ceil_divide
from jaxglm.solver.likelihood import Parameters
from jaxglm.solver.loop import SolverOptions


class BatchedInputs(TypedDict, total=False):
    """The fields of a `Problem` in which the models of a batch differ, each with the models on its first axis."""

    family: Family
    design: ColumnMajorOperator | MultiPredictorOperator
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    start: Parameters
    fixed_mask: np.ndarray
    transform: np.ndarray
    left_out: LeftOut
    border_column: np.ndarray


# From (start, stop) to the inputs of those models, or to a function that builds them on a worker thread.
type ChunkBuilder = Callable[[int, int], BatchedInputs | Callable[[], BatchedInputs]]


class Chunk(NamedTuple):
    """Some models of a batch: their indices in the batch, and their inputs."""

    model_indices: np.ndarray
    inputs: BatchedInputs

    def take(self, indices: int | slice | np.ndarray) -> Chunk:
        """Return the models at `indices` of this chunk."""
        return jax.tree.map(itemgetter(indices), self)

    def get_problem(self, shared: Problem, index: int) -> Problem:
        """Return the model at `index` of this chunk as a single problem."""
        return shared._replace(**self.take(index).inputs)


type ChunkSolver = Callable[[Chunk, SolverOptions], SolveOutput]


def _solve_vmapped(
    shared: Problem, inputs: BatchedInputs, model_count: AnyArray, detail: Detail, vmap_width: int
) -> SolveOutput:
    """Solve at least the first `model_count` models of `inputs`, `vmap_width` at a time."""
    solve_models = jax.jit(jax.vmap(lambda shared, inputs: solve_problem(shared._replace(**inputs), detail), (None, 0)))
    if vmap_width == (chunk_size := len(inputs["fixed_mask"])):
        return solve_models(shared, inputs)

    def solve_slice(index: AnyArray) -> SolveOutput:
        sliced = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, index * vmap_width, vmap_width), inputs)
        return solve_models(shared, sliced)

    def update_output(index: AnyArray, output: SolveOutput) -> SolveOutput:
        update_slice = partial(lax.dynamic_update_slice_in_dim, start_index=index * vmap_width, axis=0)
        return jax.tree.map(update_slice, output, solve_slice(index))

    shapes = jax.eval_shape(solve_slice, 0)
    zeros = jax.tree.map(lambda leaf: jnp.zeros((chunk_size, *leaf.shape[1:]), leaf.dtype), shapes)
    return lax.fori_loop(0, ceil_divide(model_count, vmap_width), update_output, zeros)


solve_chunk = CompiledFunction(_solve_vmapped)


def with_column_products(problem: Problem) -> Problem:
    """Store the products of the design's column pairs, if they fit in memory, for a batch that shares the design."""
    columns = problem.design.columns
    if columns.nbytes * (len(columns) + 1) // 2 > tuning.MAX_COLUMN_PRODUCT_BYTES:
        return problem
    return problem._replace(design=problem.design.with_products())


@dataclass(frozen=True)
class BatchTask:
    """A batch of models that differ from the problem `shared` in a few inputs."""

    shared: Problem
    model_count: int  # of models
    build_chunk: ChunkBuilder  # called in the order of the models
    element_count: int | None = None  # input elements of each model; None for one in each row
    has_row_inputs: bool = True  # whether any input has one element in each row


class BatchExecutor:
    """Solves chunks of one task's models on the devices of its plan. Every chunk runs the same compiled function."""

    def __init__(self, task: BatchTask, detail: Detail) -> None:
        self.task, self._detail = task, detail
        element_count = task.element_count or len(task.shared.y)
        self.plan = select_batch_plan(task.shared, task.model_count, element_count, task.has_row_inputs)
        devices = get_plan_devices(self.plan)
        shared_column_count = 0 if task.shared.design is None else len(task.shared.fixed_mask)
        self._vmap_width = select_vmap_width(element_count, self.plan.block_size, shared_column_count, devices[0])
        self._devices = cycle(devices)
        self._device_copies: dict[tuple[Device, bool | None], Problem] = {}

    def select_models_per_chunk(self, model_count: int) -> int:
        """Return how many of `model_count` models go into one chunk."""
        return select_chunk_step(model_count, self.plan.block_size, self._vmap_width)

    def create_solver(self, float32: bool | None) -> ChunkSolver:
        """Return a function that solves chunks on the next device. Call this in order, and the result on any thread."""
        key = next(self._devices), float32
        if key not in self._device_copies:
            self._device_copies[key] = move_to_device(self.task.shared._replace(float32=float32), float32, key[0])
        return partial(self._solve_chunk, self._device_copies[key], key[0])

    def _solve_chunk(self, shared: Problem, device: Device, chunk: Chunk, options: SolverOptions) -> SolveOutput:
        model_count, shared = len(chunk.model_indices), shared._replace(options=options)
        inputs = jax.tree.map(self._pad_to_chunk, chunk.inputs) if model_count < self.plan.block_size else chunk.inputs
        output = solve_chunk(
            shared,
            inputs,
            model_count,
            detail=self._detail,
            vmap_width=self._vmap_width,
            float32=shared.float32,
            device=device,
        )
        return jax.tree.map(itemgetter(slice(model_count)), output)

    def _pad_to_chunk(self, values: np.ndarray) -> np.ndarray:
        """Return one input of a short chunk at full size, with its last model repeated."""
        padded = allocate_aligned((self.plan.block_size, *values.shape[1:]), values.dtype)
        padded[: len(values)], padded[len(values) :] = values, values[-1]
        return padded
