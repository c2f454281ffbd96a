"""The dispersion that results report."""

import numpy as np

from jaxglm.families.compound import Compound
from jaxglm.model.specification import Model
from jaxglm.rowwise.evaluation import compute_predictor_values


def get_reported_dispersions(model: Model, coef: np.ndarray, glm_dispersions: np.ndarray) -> np.ndarray:
    """Return the dispersion for each row of `coef`, (models, terms).

    That is `glm_dispersions`, except for a user's `Density` with several parameters. There it is the parameter named
    "dispersion", or NaN if that is absent or varies by row.
    """
    family, design, names = model.family, model.observations.design, list(model.family.predictor_links)
    if len(names) == 1 or isinstance(family, Compound):
        return glm_dispersions
    if "dispersion" not in names[1:]:
        return np.full(len(coef), np.nan)
    index = names.index("dispersion")
    columns = slice(*(0, *design.predictor_splits, design.shape[1])[index : index + 2])
    if design.names[columns] != ("dispersion_(Intercept)",) or np.ptp(model.offset[index]):
        return np.full(len(coef), np.nan)
    eta = np.zeros((len(names), len(coef)))
    eta[index] = coef[:, columns.start] + model.offset[index, 0]
    return compute_predictor_values(family, eta)[index]
