"""Several devices and processes give the results of one device, and the compiled functions lower for accelerators."""

import ipaddress
import os
import pickle
import re
import socket
import subprocess
import sys
from contextlib import ExitStack

import device_worker as worker
import jax
import numpy as np
import pytest
from support import QUINE_FORMULA, TESTS_DIRECTORY, assert_close

import jaxglm as jg
from jaxglm.execution.plan import override_plan
from jaxglm.runtime.compilation import CompiledFunction
from jaxglm.runtime.settings import use_library_settings

DEVICE_COUNT = 4


def run_concurrently(commands, device_count):
    """Run Python `commands` concurrently, each with `device_count` host devices, and return their outputs."""
    flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={device_count}", "JAX_PLATFORMS": "cpu"}
    with ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen([sys.executable, *command], env=os.environ | flags, stdout=subprocess.PIPE)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        output = [process.communicate(timeout=240)[0].decode() for process in processes]
        assert [process.returncode for process in processes] == [0] * len(processes)
    return output


@pytest.fixture(scope="module")
def single_device_results():
    with override_plan(design_form="dense"):  # a streaming fit is accurate only to 1e-8
        return worker.fit_arrays(np.asarray) | worker.fit_formula() | dict(worker.fit_batches())


@pytest.fixture(scope="module")
def multi_device_results(tmp_path_factory):
    output_path = tmp_path_factory.mktemp("devices") / "results"
    run_concurrently([[worker.__file__, output_path]], DEVICE_COUNT)
    return pickle.loads(output_path.read_bytes())


def assert_results_agree(results, single_device_results):
    assert results
    for name, values in results.items():
        assert_close(
            values,
            single_device_results["plain"][:8] if name == "kernel" else single_device_results[name],
            rtol=1e-10,
            atol=1e-12,
        )


@pytest.mark.parametrize("scenario", ["numpy", "mesh", "make_mesh", "batches", "default"])
def test_several_host_devices_agree_with_one(multi_device_results, single_device_results, scenario):
    assert_results_agree(multi_device_results[scenario], single_device_results)


def test_batches_use_every_device_and_single_fits_stay_in_memory(multi_device_results):
    assert multi_device_results["devices"] == dict.fromkeys(["folds", "resamples", "many"], DEVICE_COUNT)
    assert multi_device_results["streamed"] == []


def test_a_default_device_takes_all_the_work(multi_device_results):
    assert multi_device_results["default devices"] == {DEVICE_COUNT - 1}


def is_hostname_loopback():
    """JAX's CPU collectives listen on the address to which the hostname resolves."""
    try:
        return all(ipaddress.ip_address(each[4][0]).is_loopback for each in socket.getaddrinfo(socket.gethostname(), 0))
    except OSError:
        return False


def test_two_processes_agree_with_one(single_device_results, tmp_path):
    if not is_hostname_loopback():
        pytest.skip("the hostname does not resolve to loopback")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    run_concurrently([[worker.__file__, tmp_path / rank, port, rank] for rank in "01"], device_count=1)
    for rank in "01":
        assert_results_agree(pickle.loads((tmp_path / rank).read_bytes()), single_device_results)


def test_the_distributed_example_runs_on_two_devices():
    (output,) = run_concurrently(
        [[TESTS_DIRECTORY.parent / "examples/distributed_fit.py", "--rows", "20000"]], device_count=2
    )
    assert "2 devices" in output
    assert "Observations: 20,000" in output


class CapturedCall(Exception):
    """Carries the arguments of a compiled function out of the library, before anything is compiled."""


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("job", ["single", "batched", "resampling"])
def test_compiled_functions_lower_for_accelerators(job, dtype, monkeypatch):
    data, options = jg.datasets.load("quine"), {"family": "poisson", "dtype": dtype}
    fit = jg.glm(QUINE_FORMULA, data, **options) if job == "resampling" else None
    options["family"] = "negative_binomial"
    target, run_job = {
        "single": ("in_memory._solve_unoptimized", lambda: jg.glm(QUINE_FORMULA, data, **options)),
        "batched": ("batch.solve_chunk", lambda: jg.glm_many("~ Sex", data, data[["Days"]], **options)),
        "resampling": ("batch.solve_chunk", lambda: fit.bootstrap(10, seed=0)),
    }[job]
    module, name = target.split(".")
    compiled: CompiledFunction = getattr(sys.modules[f"jaxglm.execution.{module}"], name)

    def capture_arguments(*arguments, float32, device=None, **options):
        raise CapturedCall(arguments, float32, options)

    monkeypatch.setattr(f"jaxglm.execution.{target}", capture_arguments)
    with pytest.raises(CapturedCall) as caught:
        run_job()
    arguments, float32, static_options = caught.value.args
    leaves, structure = jax.tree.flatten(arguments)
    flat_function = jax.jit(
        lambda *leaves: jax.tree.leaves(compiled.function(*structure.unflatten(leaves), **static_options))
    )
    with use_library_settings(float32):
        text = jax.export.export(flat_function, platforms=["cuda", "tpu"])(*leaves).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert ("f64" in text) == (dtype == "float64")
    assert dtype == "float64" or all("precision = [HIGHEST, HIGHEST]" in line for line in products)
