"""The in-memory executor: one compiled loop over all the rows, on one device or sharded over several."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm import tuning
from jaxglm.arrays import to_dense
from jaxglm.execution.blocked_design import BlockedDesign
from jaxglm.execution.device_source import DeviceSource, create_row_sharding, get_array_device, multiply_on_device
from jaxglm.execution.plan import ExecutionPlan, get_plan_devices
from jaxglm.execution.problem import Detail, Problem, SolveOutput, solve_problem
from jaxglm.execution.sources import RowSource, TransformedSource, map_rows
from jaxglm.linalg.operators import DesignOperator, RowMajorOperator
from jaxglm.runtime.compilation import CompiledFunction, move_to_device
from jaxglm.runtime.devices import Device, is_cpu
from jaxglm.runtime.padding import ceil_divide, floor_power_of_two, round_row_count
from jaxglm.runtime.settings import use_library_settings
from jaxglm.runtime.threads import map_parallel

type DeviceRows = tuple[DesignOperator, list[jax.Array]]  # the design, and [y, weights, offset]

_solve_optimized = CompiledFunction(partial(solve_problem, detail=Detail.COVARIANCE))
_solve_unoptimized = CompiledFunction(_solve_optimized.function, optimize=False)
_concatenate_on_device = jax.jit(jnp.concatenate)


def solve_in_memory(problem: Problem, plan: ExecutionPlan) -> SolveOutput:
    """Solve `problem` in one compiled call on the devices of `plan`."""
    devices, float32 = get_plan_devices(plan), problem.float32
    if not problem.is_dense:
        design: BlockedDesign = problem.design
        operator, (y, weights, offset) = (
            _use_resident_rows(problem) if design.source.base.devices else _transfer_rows(problem, devices)
        )
        problem = problem._replace(
            design=operator, y=y, weights=weights, offset=offset, transform=to_dense(design.transform)
        )
        return _solve_optimized(problem, float32=float32, device=get_array_device(y))
    if not is_cpu(devices[0]):
        return _solve_optimized(move_to_device(problem, float32, devices[0]), float32=float32, device=devices[0])
    is_tiny = (
        len(problem.y) <= tuning.MAX_UNOPTIMIZED_ROWS and len(problem.fixed_mask) <= tuning.MAX_UNOPTIMIZED_COLUMNS
    )
    return (_solve_unoptimized if is_tiny else _solve_optimized)(problem, float32=float32)


def _transfer_rows(problem: Problem, devices: list[Device]) -> DeviceRows:
    """Shard the rows of `problem` over `devices`. Blocks are sent in parallel, with no copy of all the rows."""
    design: BlockedDesign = problem.design
    row_count = design.shape[0]
    shard_size = round_row_count(ceil_divide(row_count, len(devices)))
    shard_element_count = shard_size * (design.source.row_element_count or 1)
    blocks_per_shard = floor_power_of_two(min(shard_element_count // tuning.TRANSFER_ELEMENTS, tuning.MAX_TRANSFERS))
    block_size = shard_size // blocks_per_shard

    def transfer_block(index: int) -> DeviceRows:
        rows = slice(min(index * block_size, row_count), min((index + 1) * block_size, row_count))
        transfer = partial(_transfer_padded, devices[index // blocks_per_shard], block_size, problem.float32)
        operator = map_rows(transfer, design.build_operator(rows, np.zeros(0)))
        return operator, [transfer(values[rows]) for values in (problem.y, problem.weights, problem.offset)]

    def join_blocks(*blocks: jax.Array) -> jax.Array:
        groups = (blocks[start : start + blocks_per_shard] for start in range(0, len(blocks), blocks_per_shard))
        shards = [_concatenate_on_device(group) if blocks_per_shard > 1 else group[0] for group in groups]
        shape = shard_size * len(devices), *shards[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, create_row_sharding(devices), shards)

    operators, vectors = zip(*map_parallel(transfer_block, range(blocks_per_shard * len(devices))), strict=True)
    with use_library_settings(problem.float32, devices[0]):
        return map_rows(join_blocks, *operators), list(map(join_blocks, *vectors, strict=True))


def _transfer_padded(device: Device, row_count: int, float32: bool | None, values: np.ndarray) -> jax.Array:
    """Return `values` on `device`, with zeros appended up to `row_count` rows."""
    if len(values) < row_count:
        values = np.concatenate([values, np.zeros((row_count - len(values), *values.shape[1:]), values.dtype)])
    with use_library_settings(float32, device):
        return jax.device_put(values, device)


def _use_resident_rows(problem: Problem) -> DeviceRows:
    """Return the rows of a `problem` whose design is already on the devices. Dropped rows remain, with weight zero."""
    design: BlockedDesign = problem.design
    base = design.source.base
    assert isinstance(base, DeviceSource)

    def materialize_source(source: RowSource) -> jax.Array:
        if isinstance(source, TransformedSource):
            return multiply_on_device(materialize_source(source.source), source.transform)
        return base.array if design.rows is None else jnp.nan_to_num(base.array)

    def shard_vector(values: np.ndarray) -> jax.Array:
        scattered = np.zeros(base.shape[0])
        scattered[design.to_source_rows(slice(None))] = values
        return jax.make_array_from_callback(scattered.shape, base.array.sharding, scattered.__getitem__)

    # A TransformedSource exists to preserve precision, so it is formed in the device's widest dtype.
    with use_library_settings(device=base.device):
        operator = RowMajorOperator(materialize_source(design.source))
    with use_library_settings(problem.float32, base.device):
        return operator, list(map(shard_vector, (problem.y, problem.weights, problem.offset)))
