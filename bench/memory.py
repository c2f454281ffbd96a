"""Peak memory of a large fit beyond X and y, on Linux: `python -m bench.memory tall`, or `mapped`."""

import argparse
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

import jaxglm as jg

COLUMN_COUNT, TALL_ROW_COUNT, MAPPED_ROW_COUNT = 50, 1_000_000, 10_000_000
ROWS_PER_BLOCK = 10_000


def simulate_into(X: np.ndarray) -> np.ndarray:
    """Write an intercept and normal predictors into `X`, and return a Poisson response."""
    rng, y = np.random.default_rng(0), np.empty(len(X))
    coef = rng.normal(0, 0.05, COLUMN_COUNT)
    for start in range(0, len(X), ROWS_PER_BLOCK):
        block = X[start : start + ROWS_PER_BLOCK]
        rng.standard_normal(out=block)
        block[:, 0] = 1
        y[start : start + ROWS_PER_BLOCK] = rng.poisson(np.exp(block @ coef))
    return y


def read_resident_bytes() -> int:
    """Return the anonymous resident memory. It includes XLA's buffers, but not the evictable pages of mapped files."""
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_fit(X: np.ndarray, y: np.ndarray) -> jg.Fit:
    """Run the first fit of the process, including compilation, and print the peak increase in memory."""
    initial_bytes = peak_bytes = read_resident_bytes()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(jg.glm_fit, X, y, family="poisson")
        while wait([future], timeout=0.001).not_done:
            peak_bytes = max(peak_bytes, read_resident_bytes())
    extra_bytes = peak_bytes - initial_bytes
    print(
        f"{len(X):,} x {COLUMN_COUNT}: X {X.nbytes / 1e6:,.0f} MB, "
        f"extra {extra_bytes / 1e6:,.0f} MB ({extra_bytes / X.nbytes:.0%} of X)"
    )
    return future.result()


def measure_in_memory() -> None:
    X = np.empty((TALL_ROW_COUNT, COLUMN_COUNT))
    measure_fit(X, simulate_into(X))


def measure_memory_mapped() -> None:
    with tempfile.TemporaryDirectory() as directory:
        if shutil.disk_usage(directory).free < 2 * 8 * MAPPED_ROW_COUNT * COLUMN_COUNT:
            raise SystemExit(f"{directory} has less than 8 GB free. Set TMPDIR to another directory.")
        X = np.lib.format.open_memmap(Path(directory) / "X.npy", "w+", float, (MAPPED_ROW_COUNT, COLUMN_COUNT))
        y = simulate_into(X)
        mapped, in_memory = measure_fit(X, y), jg.glm_fit(np.array(X), y, family="poisson")
    difference = np.abs(np.concatenate([mapped.coef - in_memory.coef, mapped.se - in_memory.se])).max()
    print(f"Maximum difference from the in-memory fit, in coefficients and standard errors: {difference:.1e}")


if __name__ == "__main__":
    jobs = {"tall": measure_in_memory, "mapped": measure_memory_mapped}
    parser = argparse.ArgumentParser(prog="python -m bench.memory", description=__doc__)
    parser.add_argument("job", choices=jobs)
    jobs[parser.parse_args().job]()
