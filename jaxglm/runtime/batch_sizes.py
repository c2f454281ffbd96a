"""The number of models in a chunk and in a `vmap` call.

Throughout, `element_count` is the number of input elements that belong to one model.
"""

from jaxglm import tuning
from jaxglm.runtime.devices import Device, get_device_memory, is_cpu, select_devices
from jaxglm.runtime.padding import ceil_divide, floor_power_of_two, round_up
from jaxglm.runtime.threads import get_thread_count


def select_batch_devices(element_count: int, model_count: int) -> list[Device]:
    """Return the devices for a batch of `model_count` models."""
    return select_devices(model_count * (element_count + tuning.MODEL_OVERHEAD_ELEMENTS))


def select_chunk_size(element_count: int, model_count: int, devices: list[Device], sends_rows: bool = True) -> int:
    """Return the number of models in one call. Without `sends_rows`, their elements exist only on the device."""
    # A small batch does not need a full chunk, and every device needs at least one chunk.
    max_useful_size = 2 * model_count - 1 if len(devices) == 1 else model_count // len(devices)
    if is_cpu(devices[0]):
        size_for_products = min(tuning.MATMUL_BATCH_MODELS, tuning.MAX_CPU_CHUNK_ELEMENTS // element_count)
        size = min(
            max(tuning.CPU_CHUNK_ELEMENTS // element_count, size_for_products),
            max(tuning.MAX_UNSPLIT_CHUNK_MODELS, model_count // tuning.MIN_CPU_CHUNKS),
            max(max_useful_size, tuning.VMAP_ELEMENTS // element_count),
        )
        return floor_power_of_two(size)
    max_elements = get_device_memory(devices[0]) // (tuning.DEVICE_BYTES_PER_ELEMENT * get_thread_count())
    size = min(max_useful_size, max_elements // element_count)
    if sends_rows:
        size_for_threads = max(
            model_count // tuning.ACCELERATOR_CHUNKS, tuning.MIN_ACCELERATOR_CHUNK_ELEMENTS // element_count
        )
        size = min(size, size_for_threads, tuning.MAX_TRANSFERRED_CHUNK_ELEMENTS // element_count)
    return floor_power_of_two(size)


def select_vmap_width(element_count: int, chunk_size: int, shared_column_count: int, device: Device) -> int:
    """Return the number of models in one `vmap` call: a divisor of `chunk_size` on a CPU, else `chunk_size`."""
    width_for_cache = min(tuning.VMAP_ELEMENTS // element_count, tuning.MAX_VMAP_WIDTH)
    width_for_products = min(tuning.VMAP_MODELS_PER_COLUMN * shared_column_count, tuning.MATMUL_BATCH_MODELS)
    vmap_width = floor_power_of_two(max(width_for_cache, width_for_products))
    return vmap_width if is_cpu(device) and not chunk_size % vmap_width else chunk_size


def select_chunk_step(model_count: int, chunk_size: int, vmap_width: int) -> int:
    """Return the number of models to put in each chunk: below `chunk_size` if a thread would otherwise be idle."""
    return min(chunk_size, round_up(ceil_divide(model_count, get_thread_count()), vmap_width))
