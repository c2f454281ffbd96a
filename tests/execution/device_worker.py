"""Save fits on several devices: `device_worker.py OUTPUT_PATH`, with `PORT RANK` to run as one of two processes."""

import pickle
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxglm as jg
from jaxglm import tuning
from jaxglm.execution import batch, dispatch

ROW_COUNT = 140_000


def simulate_arrays():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 8))
    X[:, 0] = 1
    return X, rng.poisson(np.exp(X @ np.linspace(0.5, -0.3, 8))).astype(float)


def flatten_fit(fit):
    return np.concatenate([fit.coef, fit.se, [fit.deviance], fit.fitted[::1000]])


def fit_arrays(convert_array):
    """Return fits to arrays that `convert_array` has left on the host or put on devices."""
    X, y = simulate_arrays()
    pathological = X.copy()  # a dropped row, an ill-conditioned column and a separating one
    pathological[5, 2], pathological[:, 1], pathological[:, -1] = (
        np.nan,
        X[:, 1] + 2000,
        (y == 0) & (np.arange(ROW_COUNT) < 100),
    )
    fit = jg.glm_fit(convert_array(X), convert_array(y), family="poisson")
    with warnings.catch_warnings(action="ignore", category=jg.GLMWarning):
        recovered = jg.glm_fit(convert_array(pathological), y, family="poisson")
    return {
        "plain": flatten_fit(fit),
        "pickled": flatten_fit(pickle.loads(pickle.dumps(fit))),
        "pathological": flatten_fit(recovered),
    }


def fit_formula():
    X, y = simulate_arrays()
    data = pd.DataFrame({"y": y, "x": X[:, 1], "g": pd.Categorical(np.arange(ROW_COUNT) % 7)})[:-3]
    return {"formula": flatten_fit(jg.glm("y ~ g * x", data, family="poisson"))}


def fit_kernel(convert_array):
    X, y = map(convert_array, simulate_arrays())
    with jax.enable_x64(True):
        return {"kernel": np.asarray(jax.jit(jg.kernel.fit)(jg.Poisson(), X, y).coef)}


def fit_batches():
    X, y = (values[:1000] for values in simulate_arrays())
    fit, Y = jg.glm_fit(X, y, family="poisson"), np.random.default_rng(0).poisson(3, (1000, 600))
    yield "folds", fit.loocv().coef.to_numpy()
    yield "resamples", fit.bootstrap(600, seed=0).coef.to_numpy()
    yield "many", jg.glm_many("~ x", {"x": X[:, 1]}, Y, family="poisson").coef.to_numpy()


def create_sharder(mesh):
    def convert_array(values):
        with jax.enable_x64(True):
            sharding = NamedSharding(mesh, PartitionSpec("data"))
            return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    return convert_array


def record_calls(module, name, summarize_call):
    """Return a list that receives `summarize_call(first argument, keywords)` for each call of `module.name`."""
    records, function = [], getattr(module, name)

    def record_call(first, *arguments, **options):
        records.append(summarize_call(first, options))
        return function(first, *arguments, **options)

    setattr(module, name, record_call)
    return records


def run_on_host_devices():
    tuning.TRANSFER_ELEMENTS = 1 << 15  # several transfers for each device
    streamed = record_calls(dispatch, "solve_streamed", lambda problem, options: problem.design.shape)
    used_devices = record_calls(batch, "solve_chunk", lambda problem, options: options["device"])
    shard_explicit, shard_automatic = (
        create_sharder(jax.make_mesh((jax.device_count(),), ("data",))),
        create_sharder(Mesh(jax.devices(), ("data",))),
    )
    results = {
        "make_mesh": fit_kernel(shard_explicit) | fit_arrays(shard_explicit),
        "numpy": fit_arrays(np.asarray) | fit_formula(),
        "mesh": fit_arrays(shard_automatic) | fit_kernel(shard_automatic),
        "batches": {},
        "devices": {},
    }
    for name, values in fit_batches():
        results["batches"][name], results["devices"][name] = values, len(set(used_devices))
        used_devices.clear()
    with jax.default_device(jax.devices()[-1]):
        results["default"] = dict([next(fit_batches())])
        results["default devices"] = {device.id for device in used_devices}
    return results | {"streamed": streamed}


def run_in_cluster(port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    convert_array = create_sharder(jax.make_mesh((jax.device_count(),), ("data",)))
    return fit_arrays(convert_array)


if __name__ == "__main__":
    output_path, *cluster = sys.argv[1:]
    Path(output_path).write_bytes(pickle.dumps(run_in_cluster(*cluster) if cluster else run_on_host_devices()))
