"""The keys of cached programs, which cover everything that determines a compiled program."""

import hashlib
import io
import os
import pickle
import platform
import re
import sys
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, NotImplementedType
from typing import override

import jax
import numpy as np

from jaxglm import tuning
from jaxglm.runtime.devices import Device

_VERSIONED_PACKAGES = ("jax", "jaxlib", "numpy", "optax", "scipy")
_COVERED_PACKAGES = {"jaxglm", "builtins", "copyreg", *_VERSIONED_PACKAGES}
# An array that is a constant of the program, or a call back into the process that compiled it.
_UNCACHEABLE_TEXT = re.compile(r'jax\.const|dense<["\[]|dense_resource|callback')


def _hash_source() -> bytes | None:
    """Return the hash of the library's source, or None if it is installed without source files."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return hashlib.sha256(b"\0".join(sources)).digest() if sources else None


_SOURCE_HASH = _hash_source()  # at import, because the files may be edited or upgraded while this process runs


@cache
def _describe_installation() -> str:
    """Return the versions of the libraries, and the processor's model and features."""
    processor = [platform.machine(), str(np.show_config(mode="dicts")["SIMD Extensions"])]
    with suppress(OSError):
        processor += sorted({*re.findall(r"(?m)^(?:model name|flags|Features).*", Path("/proc/cpuinfo").read_text())})
    return str((_SOURCE_HASH, sys.version, [version(name) for name in _VERSIONED_PACKAGES], processor))


def compute_key(description: bytes, device: Device) -> str:
    """Return the key of the program with this `description`, when compiled for `device` under the current settings."""
    settings = {name: value for name, value in jax.config.values.items() if not re.search("cache|_log", name)}
    thresholds = {name: value for name, value in vars(tuning).items() if name.isupper()}
    target = device.client.platform_version, device.device_kind, device.id, jax.device_count()
    context = _describe_installation(), target, os.environ.get("XLA_FLAGS"), sorted(settings.items()), thresholds
    return hashlib.sha256(str(context).encode() + description).hexdigest()


class _SignaturePickler(pickle.Pickler):
    """A pickler that refuses any code that the installation's description does not cover."""

    @override
    def reducer_override(self, value: object) -> tuple[type, tuple[object]] | NotImplementedType:
        if type(value) is partial:  # its default state depends on whether its __dict__ has been read
            return tuple, ((value.func, value.args, value.keywords),)
        is_named = isinstance(value, type | FunctionType | BuiltinFunctionType)
        package = str((value if is_named else type(value)).__module__).partition(".")[0]
        # A callable object, such as a jitted function, may wrap a user's code and be pickled by name.
        if package not in _COVERED_PACKAGES or (callable(value) and not is_named):
            raise pickle.PicklingError(f"{type(value)} may refer to a user's code.")
        if isinstance(value, FunctionType) and value.__closure__ is None:  # including lambdas and decorated functions
            return str, (f"{value.__module__}.{value.__qualname__}:{value.__code__.co_firstlineno}",)
        return NotImplemented


def describe_signature(signature: object) -> bytes | None:
    """Return `signature` in a form that is equal in every process, or None if it refers to a user's code."""
    pickler = _SignaturePickler(buffer := io.BytesIO())
    pickler.fast = True  # the memo would make the bytes depend on object identities
    try:
        pickler.dump(signature)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError):  # fmt: skip
        return None
    return _SOURCE_HASH and buffer.getvalue()


def describe_lowered(lowered: jax.stages.Lowered) -> bytes | None:
    """Return the text of a program with a user's code, or None if it may hold their data or call back into Python."""
    text = lowered.as_text()
    if _UNCACHEABLE_TEXT.search(text):
        return None
    return f"{text}{jax.tree.leaves(lowered.in_avals)}{lowered.out_tree}".encode()
