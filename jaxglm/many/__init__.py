"""Thousands of models in one call: one for each response, each group, or each added column."""

from jaxglm.many.api import glm_by, glm_many, glm_scan
from jaxglm.many.results import Fits
from jaxglm.many.scan import Scan

__all__ = ["Fits", "Scan", "glm_by", "glm_many", "glm_scan"]
