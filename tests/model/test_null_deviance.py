"""The refit behind `null_deviance`."""

import numpy as np
import pytest

import jaxglm as jg


def test_null_deviance_is_nan_if_its_refit_does_not_converge():
    x = np.linspace(-1, 1, 20)
    fit = jg.glm("y ~ x", {"y": np.arange(20) % 5, "x": x}, family="poisson", offset=500 * x)
    assert fit.converged
    with pytest.warns(jg.ConvergenceWarning, match="null_deviance is NaN"):
        assert np.isnan(fit.null_deviance)
