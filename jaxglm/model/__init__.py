"""A model and its estimate: the immutable records that inference, resampling and reports use."""

from jaxglm.execution.device_source import DeviceSource, fetch_to_host
from jaxglm.execution.plan import ExecutionPlan, SolverName
from jaxglm.execution.problem import Detail
from jaxglm.model.estimate import Estimate
from jaxglm.model.estimates import Estimates
from jaxglm.model.fitting import estimate_model
from jaxglm.model.specification import Model, specify_model

__all__ = [
    "Detail",
    "DeviceSource",
    "Estimate",
    "Estimates",
    "ExecutionPlan",
    "Model",
    "SolverName",
    "estimate_model",
    "fetch_to_host",
    "specify_model",
]
