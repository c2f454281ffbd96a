"""Compiled functions: their compiler options, and the transfer of their arguments and results."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from threading import Lock
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from jaxglm import tuning
from jaxglm.arrays import ensure_aligned
from jaxglm.runtime.devices import Device, get_host_device, is_cpu
from jaxglm.runtime.program_cache import load_or_compile
from jaxglm.runtime.settings import use_library_settings

# XLA's default is 256 bits. On a processor with 512-bit vectors, the negative binomial runs 25% faster.
_VECTOR_WIDTH_OPTION = "xla_cpu_prefer_vector_width", 512
# The library's thread pool occupies every core, and partitioning each small loop again costs more than the loop.
_LOOP_PARTITIONING_PASS = "cpu-parallel-task-assigner"
# A tree reduction materializes every term. Only float32 needs its smaller rounding error.
_TREE_REDUCTION_PASS = "tree_reduction_rewriter"
# YNNPACK's reductions start threads that busy-wait for longer than a short sum takes, so it gets only dot products.
_LIBRARY_FUSION_OPTION = "xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
_NO_OPTIMIZATION_OPTION = "xla_backend_optimization_level", 0


def move_to_device[Tree](tree: Tree, float32: bool | None, device: Device | None = None) -> Tree:
    """Transfer `tree` to `device` once, for use in many calls. On the host, small arrays stay in NumPy."""
    with use_library_settings(float32, device):
        if device not in (None, get_host_device()):
            return jax.device_put(tree, device)
        move = ensure_aligned if is_cpu(get_host_device()) and not float32 else jax.device_put
        return jax.tree.map(lambda leaf: move(leaf) if np.size(leaf) > tuning.MAX_PER_CALL_ELEMENTS else leaf, tree)


def fetch_array(result: jax.Array) -> np.ndarray:
    """Copy `result` to the host, whatever transfer guard the caller has set."""
    if jax.transfer_guard_device_to_host.value is None:
        return np.asarray(result)
    with jax.transfer_guard_device_to_host("allow"):
        return np.asarray(result)


def _fetch_as_float64(result: jax.Array) -> np.ndarray:
    array = fetch_array(result)
    return array.astype(float) if array.dtype == np.float32 else array


@cache
def _select_supported(*options: tuple[str, str | int]) -> dict[str, str | int]:
    """Return those of the compiler `options` that this version of XLA accepts."""
    try:
        with jax.default_device(get_host_device()):
            jax.jit(lambda: None).lower().compile(dict(options))
    except jax.errors.JaxRuntimeError:
        return {} if len(options) == 1 else {**_select_supported(option) for option in options}
    return dict(options)


def _select_cpu_options(float32: bool, optimize: bool) -> dict[str, str | int]:
    passes = [_LOOP_PARTITIONING_PASS] if float32 else [_LOOP_PARTITIONING_PASS, _TREE_REDUCTION_PASS]
    disabled_passes = "xla_disable_hlo_passes", ",".join(passes)
    options = _select_supported(_VECTOR_WIDTH_OPTION, _LIBRARY_FUSION_OPTION, disabled_passes, _NO_OPTIMIZATION_OPTION)
    return {name: value for name, value in options.items() if not optimize or name != _NO_OPTIMIZATION_OPTION[0]}


def _get_leaf_type(leaf: Any) -> tuple[tuple[int, ...], np.dtype | type, bool]:
    """Return the shape, the dtype and the weak typing of an array or a Python scalar."""
    return getattr(leaf, "shape", ()), getattr(leaf, "dtype", type(leaf)), getattr(leaf, "weak_type", False)


@dataclass
class _ProgramSlot:
    """One program, with the lock that lets only one thread compile it."""

    program: Compiled | None = None
    lock: Lock = field(default_factory=Lock)


@lru_cache(tuning.MAX_LOADED_PROGRAMS)
def _get_slot(*key: Hashable) -> _ProgramSlot:
    return _ProgramSlot()


class CompiledFunction:
    """A JAX function that is compiled or loaded on first use, and returns NumPy arrays.

    Positional arguments are traced, and keyword arguments are static. A call also accepts `float32=` and `device=`.
    It runs on the host, unless `device` holds one of its arguments.
    Without `optimize`, a CPU compiles it in two thirds of the time, and runs it at a third of the speed.
    """

    def __init__(self, function: Callable[..., Any], optimize: bool = True) -> None:
        self.function, self._optimize = function, optimize

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Run the function, and wait for its results."""
        return jax.tree.map(_fetch_as_float64, self._dispatch(*arguments, **options))

    def map_calls(self, calls: Iterable[tuple], **options: Any) -> Iterator[Any]:
        """Yield the result for each tuple of arguments in `calls`, dispatching later calls while one runs."""
        pending: deque[object] = deque()
        for arguments in calls:
            pending.append(self._dispatch(*arguments, **options))
            if len(pending) > tuning.PREFETCHED_CALLS:
                yield jax.tree.map(_fetch_as_float64, pending.popleft())
        yield from jax.tree.map(_fetch_as_float64, list(pending))

    def _dispatch(
        self, *arguments: Any, float32: bool | None = None, device: Device | None = None, **options: Any
    ) -> object:
        """Start a call, and return its results as JAX arrays without waiting for them."""
        device = device or get_host_device()
        with use_library_settings(float32, device):
            results = self._get_program(arguments, options, bool(float32), device)(*arguments)
            return results if is_cpu(device) else jax.copy_to_host_async(results)

    def _get_program(self, arguments: tuple, options: dict[str, Hashable], float32: bool, device: Device) -> Compiled:
        leaves, structure = jax.tree.flatten(arguments)
        leaf_types = tuple(map(_get_leaf_type, leaves))
        signature = self.function, self._optimize, tuple(options.items()), float32, structure, leaf_types
        slot = _get_slot(signature, device, *(getattr(leaf, "sharding", None) for leaf in leaves))
        with slot.lock:
            if slot.program is None:
                lower = partial(self._lower, arguments, options, float32, device)
                slot.program = load_or_compile(lower, signature, arguments, device)
            return slot.program

    def _lower(
        self, arguments: tuple, options: dict[str, Hashable], float32: bool, device: Device, keep_unused: bool
    ) -> Lowered:
        compiler_options = _select_cpu_options(float32, self._optimize) if is_cpu(device) else None
        jitted = jax.jit(
            self.function, static_argnames=tuple(options), keep_unused=keep_unused, compiler_options=compiler_options
        )
        return jitted.lower(*arguments, **options)
