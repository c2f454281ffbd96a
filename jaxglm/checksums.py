"""Protection of results from in-place edits to the caller's arrays: copy a small array, checksum a large one."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import jax
import numpy as np
from scipy import sparse
from xxhash import xxh3_64_intdigest

from jaxglm import tuning
from jaxglm.errors import DataError


class _DeviceArrayWrapper(Protocol):
    @property
    def array(self) -> jax.Array: ...


type ChecksumInput = np.ndarray | sparse.csr_array | jax.Array | _DeviceArrayWrapper
type BlockVisitor = Callable[[np.ndarray], object]


@dataclass(frozen=True, eq=False)
class BorrowedArray[Values: ChecksumInput]:
    """A reference to a dense, CSR or device array that the caller can still write to, and its checksum."""

    values: Values
    name: str
    checksum: int

    @classmethod
    def create(cls, values: Values, name: str, visit_block: BlockVisitor | None = None) -> BorrowedArray[Values]:
        """Record the checksum of `values`. `visit_block` receives each block while it is in cache."""
        return cls(values, name, compute_checksum(values, visit_block))

    def check_unchanged(self) -> None:
        """Raise DataError if any byte of `values` has changed."""
        if compute_checksum(self.values) != self.checksum:
            raise create_modified_error(self.name)

    def __reduce__(self) -> tuple[Callable[..., BorrowedArray[Values]], tuple[Values, str]]:
        # Pickling can change the memory layout, so the checksum is verified here and recomputed on loading.
        self.check_unchanged()
        return BorrowedArray.create, (self.values, self.name)


def create_modified_error(name: str) -> DataError:
    """Return the error for an array, called `name` in the message, whose checksum has changed."""
    return DataError(
        f"{name} has changed since the fit, which reads a large array in place. Fit again, or pass a copy to the fit."
    )


def compute_checksum(values: ChecksumInput, visit_block: BlockVisitor | None = None) -> int:
    """Return the XXH3 hash of every element of `values`, computed in blocks on several threads."""
    blocks = [block for buffer in _get_buffers(values) for block in _split_blocks(buffer)]
    max_threads = min(os.process_cpu_count() or 1, tuning.MAX_CHECKSUM_THREADS)
    thread_count = min(max_threads, len(blocks) // tuning.MIN_CHECKSUM_BLOCKS_PER_THREAD) or 1

    def hash_block(block: np.ndarray) -> int:
        flat = block.ravel()
        if visit_block is not None:
            visit_block(flat)
        return xxh3_64_intdigest(flat.view(np.uint8))

    def hash_partition(index: int) -> list[int]:
        start, stop = (len(blocks) * bound // thread_count for bound in (index, index + 1))
        return [hash_block(block) for block in blocks[start:stop]]

    with ThreadPoolExecutor(thread_count) as pool:
        other_partitions = pool.map(hash_partition, range(1, thread_count))
        digests = np.fromiter(chain(hash_partition(0), *other_partitions), np.uint64)
    return xxh3_64_intdigest(digests)


def compute_row_checksums(matrix: np.ndarray) -> np.ndarray:
    """Return the XXH3 hash of each row of a C-contiguous `matrix`."""
    return np.fromiter(map(xxh3_64_intdigest, matrix), np.uint64, len(matrix))


def _get_buffers(values: ChecksumInput) -> list[np.ndarray]:
    """Return the host buffers of `values`. Accelerator memory is immutable, but a CPU shard can alias a NumPy array."""
    if isinstance(values, np.ndarray):
        return [np.asarray(values)]
    if isinstance(values, sparse.sparray | sparse.spmatrix):
        return [values.data, values.indices, values.indptr]
    if isinstance(values, jax.Array):
        return [np.asarray(shard.data) for shard in values.addressable_shards if shard.device.platform == "cpu"]
    return _get_buffers(values.array)


def _split_blocks(array: np.ndarray) -> list[np.ndarray]:
    """Return views of about `tuning.CHECKSUM_BLOCK_BYTES` that cover `array` in memory order."""
    if abs(array.strides[0]) < abs(array.strides[-1]):
        array = array.T
    if array.flags.c_contiguous:
        array = array.ravel()
    step = max(tuning.CHECKSUM_BLOCK_BYTES // max(array[:1].nbytes, 1), 1)
    return [array[start : start + step] for start in range(0, len(array), step)]
