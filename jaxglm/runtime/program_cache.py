"""Compilation through the cache on disk."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import compilation_cache
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled, Lowered

from jaxglm.runtime.cache_keys import compute_key, describe_lowered, describe_signature
from jaxglm.runtime.cache_store import get_cache_directory, read_entry, write_entry
from jaxglm.runtime.devices import Device
from jaxglm.runtime.progress import show_status


def load_or_compile(lower: Callable[[bool], Lowered], signature: object, arguments: tuple, device: Device) -> Compiled:
    """Return the program that `lower` traces for `arguments`, from the cache if possible.

    The argument of `lower` is JAX's `keep_unused`.
    `signature` determines the program unless it refers to a user's code. In that case the lowered program is the key,
    so that an edit to that code takes effect. A program on several devices is not cached.
    """
    description, directory = describe_signature(signature), get_cache_directory()
    # If unused arguments were pruned, programs that read different arguments could have the same lowered form.
    get_lowered = cache(partial(lower, description is None))
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    if directory is None or any(array.sharding.device_set != {device} for array in arrays):
        return _compile(get_lowered)
    if (description := description or describe_lowered(get_lowered())) is None:
        return _compile(get_lowered)
    key = compute_key(description, device)
    if (payload := read_entry(directory, key)) is not None:
        with suppress(jax.errors.JaxRuntimeError):  # XLA checks the target too, and may reject it
            return _load(payload, arguments, device)
    compiled = _compile(get_lowered)
    if _is_jax_cache_in_use():
        return compiled
    with suppress(ValueError, NotImplementedError, jax.errors.JaxRuntimeError):  # some backends cannot serialize
        executable, _, result_structure = serialize(compiled)
        write_entry(directory, key, pickle.dumps((executable, result_structure)))
    return compiled


def _compile(lower: Callable[[], Lowered]) -> Compiled:
    with show_status("jaxglm: compiling a program"):
        return lower().compile()


def _is_jax_cache_in_use() -> bool:
    """Return whether a program may have come from JAX's cache. Serializing it again would omit its machine code."""
    # JAX keeps using a directory after its setting is cleared, and has no public query for that.
    return bool(jax.config.jax_compilation_cache_dir) or getattr(compilation_cache, "_cache", None) is not None


def _load(payload: bytes, arguments: tuple, device: Device) -> Compiled:
    _initialize_lapack()
    executable, result_structure = pickle.loads(payload)
    argument_structure = jax.tree.structure((arguments, {}))
    return deserialize_and_load(executable, argument_structure, result_structure, device.client, [device])


@cache
def _initialize_lapack() -> None:
    """JAX binds LAPACK's functions when it lowers a call to one. Without that, a loaded program can crash."""
    jax.jit(jnp.linalg.cholesky).lower(np.eye(1, dtype=np.float32))
