"""Generalised linear models on JAX: R's answers, with batched cross-validation and bootstrap."""

from jaxglm import datasets, kernel
from jaxglm.api import compare, glm, glm_fit, hurdle, lr_test, table, zeroinfl
from jaxglm.errors import (
    BatchWarning,
    BoundaryWarning,
    ConvergenceWarning,
    DataError,
    DataWarning,
    FormulaError,
    GLMWarning,
    NoCovarianceError,
    SeparationWarning,
)
from jaxglm.families import (
    Binomial,
    Density,
    Family,
    Gamma,
    Gaussian,
    Hurdle,
    InverseGaussian,
    Link,
    NegativeBinomial,
    NegativeBinomial1,
    Poisson,
    QuasiBinomial,
    QuasiPoisson,
    Tweedie,
    ZeroInflated,
    ZeroTruncated,
)
from jaxglm.fit import Fit
from jaxglm.many import Fits, Scan, glm_by, glm_many, glm_scan
from jaxglm.model import ExecutionPlan
from jaxglm.resampling.meanvar import bootstrap_mean_variance, mean_variance
from jaxglm.runtime.cache_store import clear_cache
from jaxglm.simulation import Study, generators, study

__version__ = "0.1.0"

__all__ = [
    "BatchWarning",
    "Binomial",
    "BoundaryWarning",
    "ConvergenceWarning",
    "DataError",
    "DataWarning",
    "Density",
    "ExecutionPlan",
    "Family",
    "Fit",
    "Fits",
    "FormulaError",
    "GLMWarning",
    "Gamma",
    "Gaussian",
    "Hurdle",
    "InverseGaussian",
    "Link",
    "NegativeBinomial",
    "NegativeBinomial1",
    "NoCovarianceError",
    "Poisson",
    "QuasiBinomial",
    "QuasiPoisson",
    "Scan",
    "SeparationWarning",
    "Study",
    "Tweedie",
    "ZeroInflated",
    "ZeroTruncated",
    "bootstrap_mean_variance",
    "clear_cache",
    "compare",
    "datasets",
    "generators",
    "glm",
    "glm_by",
    "glm_fit",
    "glm_many",
    "glm_scan",
    "hurdle",
    "kernel",
    "lr_test",
    "mean_variance",
    "study",
    "table",
    "zeroinfl",
]
