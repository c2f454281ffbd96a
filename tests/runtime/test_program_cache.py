"""A new process loads its programs without tracing them, and never loads a stale one."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

import jaxglm as jg
from jaxglm import tuning
from jaxglm.runtime import cache_keys, program_cache, progress
from jaxglm.runtime.cache_keys import compute_key, describe_signature
from jaxglm.runtime.compilation import CompiledFunction
from jaxglm.runtime.devices import get_host_device

PROGRAM = """
import json, jax, jax.numpy as jnp, numpy as np, jaxglm as jg
from jaxglm.runtime.compilation import CompiledFunction
events = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, fun_name="", **__: "cholesky" in fun_name or events.append(event.split("/")[-1])
)
settings = dict(jax.config.values)
result = {expression}
assert jax.config.values == settings
print(json.dumps([np.asarray(result).tolist(), events.count("backend_compile_duration"), len(events)]))
"""
FIT = "jg.glm('y ~ g', {'y': [1, 3, 4, 8], 'g': list('aabb')}, family='poisson').coef"


def run_process(directory, expression=FIT, **environment):
    """Return the value of `expression` in a new process, its compilation count, and its count of all JAX stages."""
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-c", PROGRAM.format(expression=expression)]
    environment = inherited | {"JAXGLM_CACHE_DIR": str(directory)} | environment
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """Return an empty cache directory that this process uses. Its tests compile programs that no other test has."""
    monkeypatch.setenv("JAXGLM_CACHE_DIR", str(tmp_path))
    if program_cache._is_jax_cache_in_use():
        pytest.skip("entries are not written while JAX's own cache is in use")
    return tmp_path


def test_concurrent_processes_fill_a_cache_that_a_later_one_loads_and_a_damaged_entry_is_replaced(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        first_runs = list(pool.map(run_process, [tmp_path] * 3))
    expected = first_runs[0][0]
    assert_close(expected, np.log([2, 3]))
    assert all(result == expected for result, _, _ in first_runs)
    assert max(compilation_count for _, compilation_count, _ in first_runs) > 0
    result, compilation_count, stage_count = run_process(tmp_path)
    assert (result, compilation_count) == (expected, 0)
    assert stage_count < 20  # tracing the solver takes hundreds, and binding LAPACK a few
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path, content in contents.items():
        path.write_bytes(content[: len(content) // 2])
    result, compilation_count, _ = run_process(tmp_path)
    assert result == expected
    assert compilation_count >= len(contents)
    assert run_process(tmp_path)[:2] == [expected, 0]


def test_first_loaded_program_may_call_lapack(tmp_path):
    expression = (
        "CompiledFunction(jg.linalg.factorization.factorize_symmetric)"
        "(np.diag(np.arange(1.0, 41)), np.zeros(40, bool)).solve(np.arange(1.0, 41))"
    )
    assert run_process(tmp_path, expression)[1] > 0
    result, compilation_count, _ = run_process(tmp_path, expression)
    assert compilation_count == 0
    assert_close(result, np.ones(40))


def test_program_from_the_cache_of_jax_is_not_stored(tmp_path):
    expression = "CompiledFunction(lambda x: jnp.sin(x) ** 2 + jnp.cos(x) ** 2)(np.arange(3.0))"
    jax_cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for directory in ("", tmp_path / "cache", tmp_path / "cache"):
        assert_close(run_process(directory, expression, **jax_cache)[0], np.ones(3))


def test_edit_to_a_global_that_user_code_reads_takes_effect(directory):
    for factor, entry_count in [(2.5, 1), (3.5, 2), (2.5, 2)]:
        assert CompiledFunction(lambda x: x * factor)(np.ones(2)).tolist() == [factor] * 2  # noqa: B023
        assert len(list(directory.iterdir())) == entry_count


def test_edit_that_only_changes_which_argument_is_read_takes_effect(directory):
    assert CompiledFunction(lambda x, y: -x)(1.5, 2.5) == -1.5
    assert CompiledFunction(lambda x, y: -y)(1.5, 2.5) == -2.5
    assert CompiledFunction(lambda x, y: -y)(np.float64(1.5), np.float64(2.5)) == -2.5


@pytest.mark.parametrize("size", [3, 500])
@pytest.mark.parametrize("dtype", [int, float])
def test_program_that_holds_an_array_of_the_user_is_not_stored(directory, size, dtype):
    for start in (1, 2):
        values = np.arange(start, start + size, dtype=dtype)
        assert_close(CompiledFunction(lambda x: x * values)(np.ones(size)), values)  # noqa: B023
    assert not list(directory.iterdir())


def test_program_with_a_python_callback_is_not_stored(directory):
    assert CompiledFunction(lambda x: jax.pure_callback(np.negative, x, x))(np.ones(2, np.float32)).tolist() == [-1, -1]
    assert not list(directory.iterdir())


class UserPoisson(jg.Poisson):
    pass


def scale_by_two(x):
    return 2 * x


def test_signature_is_described_only_if_it_has_no_user_code():
    user_links = [jg.Link.of("log", jnp.log, inverse) for inverse in (jnp.exp, lambda eta: jnp.exp(eta))]
    user_families = [UserPoisson(), *(jg.Poisson(link=link) for link in user_links)]
    user_functions = [scale_by_two, jax.jit(scale_by_two), lru_cache(scale_by_two), partial(scale_by_two)]
    for signature in [*map(jax.tree.structure, user_families), *user_functions]:
        assert describe_signature(signature) is None
    families = [jg.Poisson(), jg.Poisson(link="sqrt"), jg.Poisson(link="identity"), jg.Gamma(), jg.NegativeBinomial()]
    assert len({describe_signature(jax.tree.structure(family)) for family in families} - {None}) == len(families)


def test_signature_of_a_partial_does_not_depend_on_earlier_inspection():
    function = partial(compute_key, b"")
    expected = describe_signature(function)
    assert vars(function) == {}
    assert describe_signature(function) == expected is not None


def test_user_density_is_stored(directory):
    class Exponential(jg.Density):
        def log_density(self, y, mu):
            return -jnp.log(mu) - y / mu

    assert_close(jg.glm("y ~ 1", {"y": [1.0, 2.0, 6.0]}, family=Exponential()).coef, [np.log(3)])
    assert any(path.stat().st_size > 50_000 for path in directory.iterdir())  # the solver is the only large program


def test_function_is_compiled_even_if_the_caller_has_disabled_jit():
    with jax.disable_jit():
        assert CompiledFunction(lambda x: jax.lax.while_loop(lambda x: x < 5, lambda x: x * 2, x))(1.0) == 8


def test_key_covers_the_installation_flags_thresholds_and_precision(monkeypatch):
    def compute_current_key():
        return compute_key(b"program", get_host_device())

    keys = [compute_current_key()]
    assert compute_current_key() == keys[0]
    with jax.enable_x64(not jax.config.jax_enable_x64):
        keys.append(compute_current_key())
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    keys.append(compute_current_key())
    monkeypatch.setattr(tuning, "GRAM_TILE_ROWS", 7)
    keys.append(compute_current_key())
    monkeypatch.setattr(cache_keys, "_describe_installation", cache_keys._describe_installation.__wrapped__)
    for name, value in [("_SOURCE_HASH", b"edited"), ("version", lambda _: "0"), ("platform.machine", lambda: "vax")]:
        monkeypatch.setattr(f"jaxglm.runtime.cache_keys.{name}", value)
        keys.append(compute_current_key())
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("is_interactive", "delay", "is_shown"), [(True, 0, True), (True, 60, False), (False, 0, False)]
)
def test_status_line_appears_only_for_slow_work_in_an_interactive_session(
    monkeypatch, capsys, is_interactive, delay, is_shown
):
    monkeypatch.setattr(progress, "_is_interactive", lambda: is_interactive)
    monkeypatch.setattr(progress, "_STATUS_DELAY_SECONDS", delay)
    with progress.show_status("compiling"):
        time.sleep(0.2)
    assert ("compiling" in capsys.readouterr().err) == is_shown
