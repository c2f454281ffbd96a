import gc
import os
import sys
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from jaxglm.execution.plan import override_plan

# JAX keeps millions of objects from its traces, which the default threshold makes the collector traverse repeatedly.
gc.set_threshold(100_000)

# The test processes inherit this directory, and so share their compiled programs without touching the user's cache.
if "JAXGLM_CACHE_DIR" not in os.environ:
    CACHE_DIRECTORY = TemporaryDirectory()
    os.environ["JAXGLM_CACHE_DIR"] = CACHE_DIRECTORY.name


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def select_plan():
    """Return a function that overrides parts of the execution plan until the test ends."""
    with ExitStack() as stack:
        yield lambda **overrides: stack.enter_context(override_plan(**overrides))


def close_figures():
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(autouse=True)
def isolate_figures():
    """Close the figures of earlier doctests and of this test, because matplotlib warns once 20 are open."""
    close_figures()
    yield
    close_figures()
