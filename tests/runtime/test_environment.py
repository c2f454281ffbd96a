"""Fits work under the settings, streams and process model of the calling program."""

import io
import subprocess
import sys
from contextlib import redirect_stderr

import jax
import numpy as np
import pytest
from support import assert_close, simulate_frame

import jaxglm as jg
from jaxglm.runtime import compilation


def run_python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, timeout=200)


def compute_group_means():
    """Return the fitted means of a saturated Poisson model by three interfaces, and the means of its groups."""
    data = simulate_frame("poisson")
    fit = jg.glm("y ~ 0 + g", data, family="poisson")
    fit.summary(), fit.loocv()
    many = jg.glm_many("~ 0 + g", data, data[["y"]], family="poisson")
    with jax.enable_x64(True):
        X, y = jax.device_put((np.eye(3)[data["g"].astype("category").cat.codes], data["y"].to_numpy()))
        kernel_coef = jax.device_get(jg.kernel.fit(jg.Poisson(), X, y).coef)
    return np.exp([fit.coef, many.coef.iloc[0], kernel_coef]), data.groupby("g")["y"].mean()


@pytest.mark.parametrize(
    "enter_setting",
    [
        lambda: jax.default_matmul_precision("BF16_BF16_F32"),
        lambda: jax.transfer_guard("disallow"),
        lambda: jax.set_mesh(jax.make_mesh((1,), ("data",))),
    ],
    ids=["matmul precision", "transfer guard", "mesh"],
)
def test_fits_ignore_the_callers_jax_setting(enter_setting):
    with enter_setting():
        settings = dict(jax.config.values), jax.sharding.get_abstract_mesh()
        actual, expected = compute_group_means()
        assert (dict(jax.config.values), jax.sharding.get_abstract_mesh()) == settings
    assert_close(actual, [expected] * 3, rtol=1e-10)


def test_a_sharded_fit_runs_under_a_mesh_and_a_global_transfer_guard():
    run_python("""
import jax, numpy as np, jaxglm as jg
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_transfer_guard", "disallow_explicit")
jax.set_mesh(jax.make_mesh((2,), ("data",)))
group = np.arange(80_000) % 8
fit = jg.glm_fit(np.eye(8)[group], group + 1, family="poisson")
np.testing.assert_allclose(np.exp(fit.coef), np.arange(1, 9))
""")


class WriteOnlyStream:
    def write(self, text):
        return len(text)


def create_closed_stream():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.mark.parametrize("stream", [WriteOnlyStream(), create_closed_stream(), None])
def test_a_batch_runs_with_any_stderr(stream):
    fit = jg.glm("y ~ x", simulate_frame("poisson"), family="poisson")
    with redirect_stderr(stream):
        assert len(fit.loocv().coef) == 80


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_fits_before_jax_starts_and_is_told_to_spawn_afterwards():
    output = run_python("""
import os, signal, jaxglm as jg

def fit_in_child():
    if not os.fork():
        signal.alarm(150)
        try:
            print(jg.glm("y ~ 1", {"y": [1, 3]}, family="poisson").fitted[0].round(6), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

fit_in_child()
jg.glm("y ~ 1", {"y": [1, 3]}, family="poisson")
fit_in_child()
""")
    before, after = output.stdout.splitlines()
    assert before == "2.0"
    assert "'spawn'" in after


@pytest.mark.parametrize("constant", ["_VECTOR_WIDTH_OPTION", "_LIBRARY_FUSION_OPTION", "_NO_OPTIMIZATION_OPTION"])
def test_a_compiler_option_that_xla_lacks_is_skipped(constant, monkeypatch):
    monkeypatch.setattr(compilation, constant, ("xla_no_such_option", 1))
    assert compilation.CompiledFunction(lambda x: x.sum(), optimize=False)(np.arange(4.0)) == 6
    assert len(compilation._select_cpu_options(False, False)) == 3
