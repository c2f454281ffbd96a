"""Device selection. Each call to an accelerator costs milliseconds, so small work stays on the host."""

from functools import cache

import jax

from jaxglm import tuning

type Device = jax.Device


@cache
def get_host_device() -> Device:
    """Return the CPU device or, if JAX_PLATFORMS excludes it, the first local device."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def is_cpu(device: Device) -> bool:
    """Return whether `device` is a CPU."""
    return bool(device.platform == "cpu")


def get_default_devices() -> list[Device]:
    """Return the device that this thread has set with `jax.default_device`, or else all local devices."""
    default = jax.default_device.value
    return jax.local_devices(backend=default) if default is None or isinstance(default, str) else [default]


def select_devices(element_count: int) -> list[Device]:
    """Return the devices for work on `element_count` array elements."""
    devices = get_default_devices()
    return devices if element_count >= tuning.MIN_ACCELERATOR_ELEMENTS or is_cpu(devices[0]) else [get_host_device()]


def has_float64(device: Device) -> bool:
    """Return whether `device` supports float64. A TPU only emulates it, and not for every operation."""
    return bool(device.platform != "tpu")


@cache
def get_device_memory(device: Device) -> int:
    """Return the number of bytes that JAX may allocate on `device`."""
    return int((device.memory_stats() or {}).get("bytes_limit", tuning.DEFAULT_DEVICE_BYTES))
