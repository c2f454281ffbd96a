"""Types and aligned allocation for the arrays that the host passes to compiled programs."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.random import BitGenerator, Generator, RandomState, SeedSequence
from numpy.typing import DTypeLike
from scipy import sparse

from jaxglm import tuning

# A NumPy array on the host, and a JAX array or tracer in a compiled program. With a union, the type checker
# would reject each function that accepts only one of the two.
type AnyArray = Any

ALIGNMENT = 64  # bytes; JAX copies a host array unless its address is a multiple of this


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = float) -> np.ndarray:
    """Return an uninitialised array that JAX can use without a copy, unless it is too small for that to matter."""
    byte_count = prod(shape) * np.dtype(dtype).itemsize
    if byte_count < tuning.MIN_ALIGNED_BYTES:
        return np.empty(shape, dtype)
    buffer = np.empty(byte_count + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % ALIGNMENT)


def ensure_aligned(array: np.ndarray) -> np.ndarray:
    """Return `array` if it is aligned and C-contiguous, and a copy from `copy_aligned` otherwise."""
    return array if array.flags.c_contiguous and not array.ctypes.data % ALIGNMENT else copy_aligned(array, array.dtype)


def copy_aligned(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return `array.astype(dtype)` in memory from `allocate_aligned`."""
    copy = allocate_aligned(array.shape, dtype)
    copy[...] = array
    return copy


def take_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `array[indices]`. Skipping the bounds check is several times faster, so `indices` must be valid."""
    if not array.flags.c_contiguous:  # `take` would first copy the entire array
        return array[indices]
    return array.take(indices, 0, allocate_aligned((*indices.shape, *array.shape[1:]), array.dtype), "clip")


def is_broadcast(values: np.ndarray) -> bool:
    """Return whether `values` is a scalar broadcast along the last axis, as default weights and offsets are."""
    return values.strides[-1] == 0


def to_dense(block: np.ndarray | sparse.sparray | sparse.spmatrix) -> np.ndarray:
    """Return `block` as a NumPy array, converting it if it is sparse."""
    return block.toarray() if isinstance(block, sparse.sparray | sparse.spmatrix) else block


# What `numpy.random.default_rng` accepts. None draws entropy from the operating system.
type Seed = int | np.integer | Sequence[int] | np.ndarray | SeedSequence | BitGenerator | Generator | RandomState | None
