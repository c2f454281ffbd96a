"""Labelled batches of refits, and the base class of the cross-validation and bootstrap results."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from jaxglm.errors import check_result_size
from jaxglm.model import Estimate, Estimates
from jaxglm.model.dispersion import get_reported_dispersions
from jaxglm.report.text import Reportable

_SCALARS_PER_REFIT = 10  # status, loss, iteration count, shape and the other scalar outputs of the solver


def check_refit_count(request: str, refit_count: int, element_count: int, advice: str) -> None:
    """Raise ValueError if `refit_count` refits, each with arrays of `element_count` numbers, exceed the size limit."""
    check_result_size(request, int(refit_count) * (element_count + _SCALARS_PER_REFIT), advice)


@dataclass(frozen=True, eq=False)
class Refits:
    """A batch of refits of `estimate`, whose parameters are indexed by `labels`."""

    estimate: Estimate
    estimates: Estimates
    labels: pd.Index

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> Refits:
        """Return `estimate` itself as a batch of one."""
        return cls(estimate, estimate.as_batch, pd.RangeIndex(1))

    @cached_property
    def coef(self) -> pd.DataFrame:
        """The coefficients, (refits, terms); NaN for those that `estimate` does not identify."""
        values = np.where(self.estimate.is_unidentified, np.nan, self.estimates.coef)
        return pd.DataFrame(values, self.labels, self.estimate.model.observations.design.names)

    @cached_property
    def theta(self) -> pd.Series:
        """The negative binomial's theta."""
        return pd.Series(self.estimates.get_shapes("theta"), self.labels, name="theta")

    @cached_property
    def phi(self) -> pd.Series:
        """NB1's phi."""
        return pd.Series(self.estimates.get_shapes("phi"), self.labels, name="phi")

    @cached_property
    def dispersion(self) -> pd.Series:
        """Pearson's estimate of the dispersion, or 1 if the family fixes it."""
        return pd.Series(self.estimates.dispersions, self.labels, name="dispersion")

    @cached_property
    def status(self) -> pd.Series:
        """The name of each status."""
        return pd.Series(self.estimates.status_names, self.labels, name="status")


class RefitResult(Reportable):
    """A result with one refit for each fold or replicate. Every attribute returns a copy."""

    _refits: Refits

    @property
    def coef(self) -> pd.DataFrame:
        """The coefficients, with one row for each refit and one column for each term."""
        return self._refits.coef.copy()

    @property
    def theta(self) -> pd.Series:
        """The negative binomial's theta in each refit."""
        return self._refits.theta.copy()

    @property
    def phi(self) -> pd.Series:
        """NB1's phi in each refit."""
        return self._refits.phi.copy()

    @property
    def dispersion(self) -> pd.Series:
        """The dispersion in each refit."""
        refits, result = self._refits, self._refits.dispersion.copy()
        result[:] = get_reported_dispersions(refits.estimate.model, refits.coef.to_numpy(), result.to_numpy())
        return result

    @property
    def status(self) -> pd.Series:
        """The status of each refit: "ok", or the lower-case name of another `Status`."""
        return self._refits.status.copy()
