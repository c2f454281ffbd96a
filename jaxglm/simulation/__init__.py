"""Simulation studies of the bias, coverage and power of methods for overdispersed counts."""

from jaxglm.simulation import generators
from jaxglm.simulation.studies import Study, study

__all__ = ["Study", "generators", "study"]
