"""Many fits in one process: from several threads, and of changing shapes."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax.monitoring
import numpy as np
from support import assert_close
from threadpoolctl import threadpool_info

import jaxglm as jg


def fit_group_means(seed, row_count=None):
    """Return a Poisson fit with one coefficient for each group, and the logs of the group means."""
    rng = np.random.default_rng(seed)
    row_count, level_count = row_count or rng.integers(130, 250), rng.integers(2, 9)
    group = np.arange(row_count) % level_count
    y = rng.poisson(5 + group)
    fit = jg.glm_fit(np.eye(level_count)[group], y, family="poisson")
    return fit, np.log(np.bincount(group, y) / np.bincount(group))


def test_concurrent_fits_are_correct_and_restore_the_blas_thread_count():
    def run_job(seed):
        fit, expected = fit_group_means(seed, 20_000 if seed % 4 == 0 else None)
        assert_close(fit.coef, expected)
        return fit.bootstrap(20, seed=0).coef if seed % 4 == 1 else fit.coef

    thread_counts = [library["num_threads"] for library in threadpool_info()]
    with ThreadPoolExecutor(4) as pool:
        concurrent_results = list(pool.map(run_job, range(16)))
    for seed, result in enumerate(concurrent_results):
        assert_close(result, run_job(seed), rtol=1e-12)
    assert [library["num_threads"] for library in threadpool_info()] == thread_counts


def test_a_thousand_fits_of_varying_shape_neither_compile_nor_leak_memory():
    fit_group_means(0)
    events = []

    def record_event(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    tracemalloc.start()
    try:
        for seed in range(1000):
            fit, expected = fit_group_means(seed)
            assert_close(fit.coef, expected)
        gc.collect()
        retained_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert not events
    assert retained_bytes < 500_000
