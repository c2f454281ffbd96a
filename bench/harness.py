"""Time each implementation of a job in a separate process, and compare the results."""

import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

type Data = dict[str, Any]  # the inputs of a job; each key is also a variable name in R
type TimedFunction = Callable[[Data], ArrayLike]

ROOT = Path(__file__).parent.parent
# measure.R repeats these three limits.
WARM_BUDGET_SECONDS, MAX_CALL_COUNT, MAX_REPEATED_CALL_SECONDS = 2.0, 200, 10.0


@dataclass(frozen=True)
class Implementation:
    """One library's code for a job: a Python function of the data, or an R expression over its keys."""

    name: str
    code: TimedFunction | str
    package: str  # the Python module or R package to load before timing
    fraction: float = 1.0  # of the job's loop that `code` runs; times are divided by it
    is_comparable: bool = True  # False if `code` computes less than the job requires
    tolerance: float = 1e-4  # peers have loose default convergence criteria


@dataclass(frozen=True)
class Job:
    """A workload, with its implementations and the minimum speedup of jaxglm."""

    name: str
    description: str
    target: float  # minimum ratio of the peer's warm time to jaxglm's
    create_data: Callable[[], Data]
    run_jaxglm: TimedFunction
    peers: Sequence[Implementation] = ()
    reference_peer: str | None = None  # the peer to which `target` applies; None selects the fastest

    def __post_init__(self) -> None:
        if self.reference_peer not in (None, *(peer.name for peer in self.peers)):
            raise ValueError(f"reference_peer={self.reference_peer!r} is not a peer of job {self.name!r}.")

    @property
    def implementations(self) -> dict[str, Implementation]:
        return {"jaxglm": Implementation("jaxglm", self.run_jaxglm, "jaxglm")} | {
            peer.name: peer for peer in self.peers
        }


class Timing(NamedTuple):
    first_seconds: float
    warm_seconds: float
    peak_mb: float
    result: np.ndarray


def time_function(function: TimedFunction, data: Data, budget_seconds: float = WARM_BUDGET_SECONDS) -> Timing:
    """Time the first call, then the median of the warm calls that fit in `budget_seconds`."""
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < MAX_CALL_COUNT and sum(seconds[1:]) < budget_seconds):
        start = time.perf_counter()
        result = np.asarray(function(data), float).ravel()
        seconds.append(time.perf_counter() - start)
        if len(seconds) == 1 and seconds[0] > MAX_REPEATED_CALL_SECONDS and "jax" not in sys.modules:
            seconds.append(seconds[0])  # without compilation, the first call is as fast as a warm one
    return Timing(seconds[0], median(seconds[1:]), _read_peak_mb(), result)


def _read_peak_mb() -> float:
    # On Linux, ru_maxrss can inherit the peak of the parent process.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def save_data(data: Data, directory: Path) -> None:
    """Write `data` as a pickle for Python, and as binary vectors with a loader script for R."""
    (directory / "data.pickle").write_bytes(pickle.dumps(data, protocol=5))

    def write_vector(values: ArrayLike) -> str:
        """Write `values` to a new file, and return the R expression that reads them."""
        series, path = pd.Series(values), directory / f"{len(list(directory.iterdir()))}.bin"
        if series.dtype.kind not in "fiub":
            codes, levels = pd.factorize(series, sort=True)
            return f"factor({write_vector(codes)}, labels = c({', '.join(json.dumps(str(level)) for level in levels)}))"
        series.to_numpy(float).tofile(path)
        return f"readBin({json.dumps(str(path))}, 'double', {len(series)})"

    lines = []
    for name, value in data.items():
        if isinstance(value, pd.DataFrame):
            lines.append(f"{name} <- data.frame({', '.join(f'{key} = {write_vector(value[key])}' for key in value)})")
        elif isinstance(value, np.ndarray):
            vector = write_vector(value.ravel(order="F"))
            lines.append(f"{name} <- {vector if value.ndim == 1 else f'matrix({vector}, {len(value)})'}")
        elif isinstance(value, str | int | float):
            lines.append(f"{name} <- {json.dumps(value)}")
    (directory / "data.R").write_text("\n".join(lines))


def _find_program(programs: list[str], *arguments: str) -> str | None:
    """Return the first of `programs` that exits with status 0 when given `arguments`."""
    for program in filter(shutil.which, programs):
        if subprocess.run([program, *arguments], cwd=ROOT, capture_output=True).returncode == 0:
            return program
    return None


@cache
def find_rscript(package: str) -> str | None:
    """Return the first program in RSCRIPTS (a list in the format of PATH) that has `package`."""
    check = f"quit(status = !nzchar(system.file(package = '{package}')))"
    return _find_program(os.environ.get("RSCRIPTS", "Rscript").split(os.pathsep), "-e", check)


@cache
def find_python(module: str) -> str | None:
    """Return this interpreter if it has the top-level package of `module`, or else the first in PYTHONS that does."""
    check = f"from importlib.util import find_spec; exit(not find_spec({module.partition('.')[0]!r}))"
    return _find_program([sys.executable, *os.environ.get("PYTHONS", "").split(os.pathsep)], "-c", check)


def find_interpreter(implementation: Implementation) -> str | None:
    """Return the program that can run `implementation`, or None if its package is not installed."""
    return (find_rscript if isinstance(implementation.code, str) else find_python)(implementation.package)


def time_implementation(job: Job, implementation: Implementation, directory: Path) -> Timing:
    """Time `implementation` in a new process, on the data saved in `directory`."""
    if isinstance(implementation.code, str):
        script, result_path = Path(__file__).with_name("measure.R"), directory / "result.txt"
        arguments = [script, directory / "data.R", implementation.package, implementation.code, result_path]
    else:
        arguments = ["-m", "bench", "--worker", job.name, implementation.name, directory]
    first_seconds, warm_seconds, peak_mb, result = spawn_worker(
        [find_interpreter(implementation), *arguments], directory
    )
    return Timing(first_seconds / implementation.fraction, warm_seconds / implementation.fraction, peak_mb, result)


def spawn_worker(command: Sequence[object], directory: Path) -> Timing:
    """Run `command` with an empty program cache, and read the timing that it writes to `directory`."""
    environment = os.environ | {"JAXGLM_CACHE_DIR": mkdtemp(dir=directory)}
    process = subprocess.run(list(map(str, command)), cwd=ROOT, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr[-1500:])
    first_seconds, warm_seconds, peak_mb, *result = np.loadtxt(directory / "result.txt")
    return Timing(first_seconds, warm_seconds, peak_mb, np.array(result))


def run_worker(
    function: TimedFunction, package: str, directory: Path, budget_seconds: float = WARM_BUDGET_SECONDS
) -> None:
    """Time `function` in this process, excluding the import of `package`, and write the timing to `directory`."""
    import_module(package)
    timing = time_function(function, pickle.loads((directory / "data.pickle").read_bytes()), budget_seconds)
    np.savetxt(directory / "result.txt", [*timing[:3], *timing.result])


def run_python(program: str) -> str:
    """Run `program` in a new interpreter, and return its standard output."""
    return subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True).stdout


def compute_relative_difference(jaxglm_result: np.ndarray, peer_result: np.ndarray) -> float:
    """Return the 99th percentile of the relative differences, over the prefix that the peer computed."""
    if not len(peer_result):
        return np.nan
    prefix = jaxglm_result[: len(peer_result)]
    scale = np.maximum(np.abs(prefix), np.nanmedian(np.abs(prefix)))  # the median keeps values near 0 from dominating
    return float(np.nanquantile(np.abs(prefix - peer_result) / scale, 0.99))
