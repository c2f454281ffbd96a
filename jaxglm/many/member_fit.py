"""One model of a batch as a full `Fit`, whose coefficients keep the meaning that they have in the batch."""

from dataclasses import replace

import numpy as np

from jaxglm.fit import Fit, fit_model
from jaxglm.inference.estimability import find_aliasing
from jaxglm.model import Model


def fit_member(model: Model, is_aliased_in_batch: np.ndarray) -> Fit:
    """Fit `model`. If it aliases a column that the batch does not, the coefficients confounded with it are NaN."""
    fit = fit_model(model)
    estimate = fit._estimate
    is_confounded = find_aliasing(estimate.basis).find_confounded_with(~is_aliased_in_batch)
    return Fit(replace(estimate, confounded=is_confounded)) if is_confounded.any() else fit
