"""How a problem is executed. Every choice between executors is made in this module."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import prod
from typing import Literal, TypedDict, Unpack

import jax

from jaxglm import tuning
from jaxglm.execution.blocked_design import BlockedDesign
from jaxglm.execution.problem import Problem
from jaxglm.families import Family
from jaxglm.runtime.batch_sizes import select_batch_devices, select_chunk_size
from jaxglm.runtime.devices import Device, get_device_memory, get_host_device, has_float64, is_cpu, select_devices

type SolverName = Literal["auto", "irls", "lbfgs"]
type DesignForm = Literal["dense", "blocked", "matrix_free"]
type Executor = Literal["in_memory", "streaming", "batch"]
type HessianPolicy = Literal["exact", "reused", "bfgs", "lbfgs"]


@dataclass(frozen=True, repr=False)
class ExecutionPlan:
    """How a fit was computed. Every plan gives the same estimates, to the solver's tolerance.

    Attributes
    ----------
    executor : {"in_memory", "streaming", "batch"}
        One compiled loop over all the rows, a host loop over blocks of rows, or `vmap` over chunks of models.
    device : str
        The kind of device, such as "cpu" or "NVIDIA H100".
    precision : {"float64", "float32"}
        The dtype of the iteration.
    block_size : int
        The rows in one call, which may include padding. For a batch, the models in one call.
    hessian : {"exact", "reused", "bfgs", "lbfgs"}
        Computed at every iterate, kept while the steps contract, kept and corrected by BFGS updates, or never formed.
    platform : str
        JAX's name for the backend.
    device_ids : tuple of int
        The identifiers of the devices that ran the fit.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson").plan
    ExecutionPlan(in_memory on cpu, float64, 256 rows per call, exact Hessian)
    """

    executor: Executor
    device: str
    precision: Literal["float64", "float32"]
    block_size: int
    hessian: HessianPolicy
    platform: str
    device_ids: tuple[int, ...]

    def __repr__(self) -> str:
        """Return the plan in one line."""
        devices = self.device if len(self.device_ids) == 1 else f"{len(self.device_ids)} × {self.device}"
        block = f"{self.block_size:,} {'models' if self.executor == 'batch' else 'rows'} per call"
        return f"ExecutionPlan({self.executor} on {devices}, {self.precision}, {block}, {self.hessian} Hessian)"


class PlanOverrides(TypedDict, total=False):
    """Choices that replace those of the thresholds. `executor` and `block_size` apply to single fits."""

    design_form: DesignForm
    executor: Literal["in_memory", "streaming"]
    block_size: int
    chunk_size: int
    use_schur_basis: bool


_OVERRIDES: ContextVar[PlanOverrides] = ContextVar("plan_overrides")


@contextmanager
def override_plan(**overrides: Unpack[PlanOverrides]) -> Iterator[None]:
    """Select parts of the plan directly in this thread, so that tests can run every plan on the same data."""
    token = _OVERRIDES.set(_get_overrides() | overrides)
    try:
        yield
    finally:
        _OVERRIDES.reset(token)


def _get_overrides() -> PlanOverrides:
    return _OVERRIDES.get({})


def get_plan_devices(plan: ExecutionPlan) -> list[Device]:
    """Return the devices of `plan`, which stores only their identifiers so that it can be pickled."""
    return [device for device in jax.devices(plan.platform) if device.id in plan.device_ids]


def _create_plan(
    executor: Executor, problem: Problem, devices: list[Device], block_size: int, hessian: HessianPolicy
) -> ExecutionPlan:
    device, device_ids = devices[0], tuple(each.id for each in devices)
    is_float64 = has_float64(device) and not problem.float32
    return ExecutionPlan(
        executor,
        device.device_kind,
        "float64" if is_float64 else "float32",
        block_size,
        hessian,
        device.platform,
        device_ids,
    )


def select_design_form(family: Family, shape: tuple[int, int], solver: SolverName, is_on_device: bool) -> DesignForm:
    """Return whether a design of this `shape` is formed, read in blocks, or used without any Gram matrix."""
    if not family.supports_irls:
        return "dense"
    if shape[1] > tuning.MAX_GRAM_COLUMNS_BY_SOLVER[solver]:
        return "matrix_free"
    is_large = is_on_device or prod(shape) > tuning.MAX_DENSE_ELEMENTS
    return _get_overrides().get("design_form", "blocked" if is_large else "dense")


def should_use_schur_basis(level_count: int) -> bool:
    """Return whether the indicator columns of a factor with `level_count` columns are eliminated first."""
    return _get_overrides().get("use_schur_basis", level_count >= tuning.MIN_SCHUR_COLUMNS)


def select_plan(problem: Problem) -> ExecutionPlan:
    """Return the plan for one solve of `problem`."""
    overrides = _get_overrides()
    devices, is_in_memory = (
        _select_dense_placement(problem) if problem.is_dense else _select_blocked_placement(problem.design)
    )
    if overrides.get("executor", "in_memory" if is_in_memory else "streaming") == "in_memory" and not problem.lbfgs:
        return _create_plan("in_memory", problem, devices, len(problem.y), "exact")
    block_size = overrides.get("block_size", problem.blocked_design.source.block_size)
    return _create_plan("streaming", problem, [get_host_device()], block_size, "lbfgs" if problem.lbfgs else "bfgs")


def _select_dense_placement(problem: Problem) -> tuple[list[Device], bool]:
    """Return the device for a formed design, and whether one compiled loop is the faster executor."""
    device = select_devices(problem.design.columns.size)[0]
    gains_from_pilot = (
        problem.start.shift_fraction and not problem.family.supports_irls and len(problem.y) > tuning.MAX_DENSITY_ROWS
    )
    return ([get_host_device()], not gains_from_pilot) if is_cpu(device) else ([device], True)


def _select_blocked_placement(design: BlockedDesign) -> tuple[list[Device], bool]:
    """Return the devices that would hold the rows, and whether to load them. One CPU is faster in blocks."""
    if devices := design.source.base.devices:
        return devices, True
    devices, row_elements = select_devices(prod(design.shape)), design.source.row_element_count
    if (is_cpu(devices[0]) and len(devices) == 1) or row_elements is None:
        return devices, False
    element_count = design.shape[0] * (tuning.IN_MEMORY_DESIGN_COPIES * row_elements + tuning.IN_MEMORY_VECTORS)
    return devices, 8 * element_count < sum(map(get_device_memory, devices))


def select_batch_plan(shared: Problem, model_count: int, element_count: int, sends_rows: bool) -> ExecutionPlan:
    """Return the plan for `model_count` models, each with `element_count` input elements."""
    devices = select_batch_devices(element_count, model_count)
    default_size = select_chunk_size(element_count, model_count, devices, sends_rows)
    chunk_size = _get_overrides().get("chunk_size", default_size)
    is_reused = shared.parent is not None and shared.parent.reuse_hessian is not None
    return _create_plan("batch", shared, devices, chunk_size, "reused" if is_reused else "exact")
