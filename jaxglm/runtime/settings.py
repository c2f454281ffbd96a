"""The JAX settings under which compiled functions run, whatever the calling process has configured."""

import os
from contextlib import ExitStack
from typing import Literal

import jax
import numpy as np
from jax._src.xla_bridge import backends_are_initialized  # JAX has no public equivalent
from numpy.typing import DTypeLike

from jaxglm.errors import check_choice
from jaxglm.linalg.control import TRACE_SETTINGS
from jaxglm.runtime.devices import Device, get_default_devices, get_host_device, has_float64

_SETTINGS = [*TRACE_SETTINGS, (jax.debug_nans, False), (jax.debug_infs, False)]
_TRANSFER_GUARDS = (
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_device,
    jax.transfer_guard_device_to_host,
)

_runtime_process_id: int | None = None  # recorded at a fork, if JAX's runtime has started


def _record_runtime_process() -> None:
    global _runtime_process_id
    if _runtime_process_id is None and backends_are_initialized():
        _runtime_process_id = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_record_runtime_process)


def use_library_settings(float32: bool | None = None, device: Device | None = None) -> ExitStack:
    """Enter the library's precision and JAX's default settings, for this thread only.

    Work for a `device` other than the host must have an argument on that device.
    """
    if _runtime_process_id not in (None, os.getpid()):
        raise RuntimeError(
            "This process was forked after JAX had started, and JAX would deadlock in it. Start worker processes with "
            "multiprocessing.get_context('spawn'), or fit the models in one call with glm_many or glm_by."
        )
    stack, device = ExitStack(), device or get_host_device()
    stack.enter_context(jax.enable_x64(not float32 and has_float64(device)))
    if device == get_host_device() != get_default_devices()[0]:
        stack.enter_context(jax.default_device(device))
    if not jax.sharding.get_abstract_mesh().empty:
        stack.enter_context(jax.set_mesh(None))
    if any(guard.value for guard in _TRANSFER_GUARDS):
        stack.enter_context(jax.transfer_guard("allow"))
    if jax.config.jax_disable_jit:
        stack.enter_context(jax.disable_jit(False))
    for setting, default in _SETTINGS:
        if setting.value != default:  # entering every context would cost as much as a small compiled call
            stack.enter_context(setting(default))
    return stack


def is_float32(dtype: DTypeLike) -> bool:
    """Return whether the `dtype=` option is float32, and raise ValueError unless it is float32 or float64."""
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    check_choice("dtype", name, ("float64", "float32"))
    return name == "float32"


type FloatDType = Literal["float64", "float32"] | type[np.floating] | np.dtype
