"""A row source whose array is on an accelerator or on several devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import override

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
lazy from jax.experimental.multihost_utils import process_allgather

from jaxglm.execution.sources import DenseSource, MatrixIndex, RowSelection, RowSource
from jaxglm.linalg.products import matmul
from jaxglm.runtime.compilation import fetch_array
from jaxglm.runtime.devices import Device, is_cpu
from jaxglm.runtime.settings import use_library_settings

multiply_on_device = jax.jit(lambda matrix, other: matmul(matrix.astype(other.dtype), other))


def create_row_sharding(devices: Sequence[Device] | np.ndarray) -> NamedSharding:
    """Return the sharding that splits the first axis of an array over `devices`."""
    return NamedSharding(Mesh(np.ravel(devices), ("rows",)), PartitionSpec("rows"))


def get_array_device(array: jax.Array) -> Device:
    """Return one of the devices that hold `array`."""
    return next(iter(array.sharding.device_set))


def fetch_to_host[Other](values: jax.Array | Other) -> np.ndarray | Other:
    """Convert a JAX array to NumPy, even if other processes hold some shards. Return other `values` unchanged."""
    if not isinstance(values, jax.Array):
        return values
    if values.is_fully_addressable:
        return fetch_array(values)
    with use_library_settings(device=get_array_device(values)):
        return process_allgather(values, tiled=True)


@dataclass(frozen=True, eq=False)
class DeviceSource(RowSource):
    """A JAX array on an accelerator or on several devices. Only vectors and samples of rows go to the host."""

    array: jax.Array
    ndim, dtype = 2, np.dtype(float)

    @classmethod
    def wrap_array[Other](cls, X: jax.Array | Other) -> DeviceSource | jax.Array | Other:
        """Return `X` as a source if it is a matrix on an accelerator or on several devices, and otherwise unchanged."""
        if not isinstance(X, jax.Array) or X.ndim != 2:
            return X
        if is_cpu(get_array_device(X)) and len(X.sharding.device_set) == 1:
            return X
        mesh = X.sharding.mesh if isinstance(X.sharding, NamedSharding) else None
        devices = np.ravel(
            mesh.devices if isinstance(mesh, Mesh) else sorted(X.devices(), key=lambda device: device.id)
        )
        # Use a new mesh, because the caller's may have explicit axes, which reject reductions over sharded rows.
        with use_library_settings(device=devices[0]):
            return cls(jax.device_put(X, create_row_sharding(devices[: gcd(len(X), len(devices))])))

    @property
    @override
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    @override
    def devices(self) -> list[Device]:
        return list(self.array.sharding.device_set)

    @property
    def device(self) -> Device:
        """One of the devices that hold the rows."""
        return get_array_device(self.array)

    def __reduce__(self) -> tuple[type, tuple[np.ndarray]]:
        return DenseSource, (fetch_to_host(self.array),)  # JAX's pickling would round float64 to float32

    def __getitem__(self, index: MatrixIndex) -> np.ndarray:
        with use_library_settings(device=self.device):
            return fetch_to_host(self.array[index]).astype(float)

    def __matmul__(self, other: np.ndarray) -> np.ndarray:
        with use_library_settings(device=self.device):
            return fetch_to_host(multiply_on_device(self.array, other)).astype(float)

    @override
    def read_rows(self, rows: RowSelection) -> np.ndarray:
        return self[rows]
