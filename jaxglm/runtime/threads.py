"""The library's thread pool, and the limit on BLAS threads that keeps the cores free for it."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from itertools import chain, islice

import jax
lazy from threadpoolctl import ThreadpoolController

from jaxglm import tuning
from jaxglm.runtime.padding import ceil_divide, round_up

_BLAS_LOCK = threading.Lock()


@cache
def get_thread_count() -> int:
    """Return the size of the thread pool: one thread for each core, and at least one for each device."""
    return max(min(os.process_cpu_count() or 1, tuning.MAX_THREADS), jax.local_device_count())


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_thread_count(), thread_name_prefix="jaxglm")


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def _use_one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread. One caller at a time sets the limit, because only its thread can restore it."""
    with ExitStack() as stack:
        if _BLAS_LOCK.acquire(blocking=False):
            stack.callback(_BLAS_LOCK.release)
            stack.enter_context(_get_blas_controller().limit(limits=1, user_api="blas"))
        yield


def limit_blas_threads(
    row_count: int, column_count: int, *, uses_thread_pool: bool = True
) -> AbstractContextManager[None]:
    """Return a context that limits BLAS to one thread, if that is faster for a design of this shape.

    After each product, BLAS threads busy-wait for tens of milliseconds on the cores that the thread pool needs.
    `uses_thread_pool` says whether the work inside the context runs on that pool.
    """
    low, high = tuning.BLAS_LIMIT_COLUMN_RANGE
    max_pool_columns = min(max(low, row_count // tuning.BLAS_LIMIT_ROWS_PER_COLUMN), high)
    max_columns = max_pool_columns if uses_thread_pool else tuning.MAX_SERIAL_BLAS_LIMIT_COLUMNS
    starts_blas_threads = (
        row_count > tuning.MAX_UNTHREADED_BLAS_ROWS or row_count * column_count > tuning.MAX_UNTHREADED_BLAS_ELEMENTS
    )
    return _use_one_blas_thread() if starts_blas_threads and column_count <= max_columns else nullcontext()


def partition_jobs(job_count: int) -> list[range]:
    """Split `range(job_count)` into partitions of nearly equal length, the same number for each thread."""
    partition_count = min(
        job_count, round_up(ceil_divide(job_count, tuning.MAX_JOBS_PER_PARTITION), get_thread_count())
    )
    return [
        range(index * job_count // partition_count, (index + 1) * job_count // partition_count)
        for index in range(partition_count)
    ]


def map_parallel[Job, Result](function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """Yield `function(job)` in order, computed on the thread pool.

    Only a few `jobs` are pending at a time, which bounds memory and lets KeyboardInterrupt stop the work.
    """
    jobs, thread_count = iter(jobs), get_thread_count()
    first_jobs = list(islice(jobs, thread_count + 1))
    # Submitting a small job costs more than running it, so if there are few jobs, this thread runs the first.
    inline_jobs = first_jobs[:1] if len(first_jobs) <= thread_count else []
    pending: deque[Future[Result]] = deque()
    try:
        for job in chain(first_jobs[len(inline_jobs) :], jobs):
            pending.append(_get_thread_pool().submit(function, job))
            if len(pending) > tuning.PENDING_JOBS_PER_THREAD * thread_count:
                yield pending.popleft().result()
        yield from map(function, inline_jobs)
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
