"""Response distributions and links: elementwise functions only."""

from typing import Literal

from jaxglm.errors import check_choice
from jaxglm.families.base import Family
from jaxglm.families.binomial import Binomial, QuasiBinomial
from jaxglm.families.checks import check_definition
from jaxglm.families.compound import Hurdle, ModelledDispersion, NegativeBinomial1, ZeroInflated, ZeroTruncated
from jaxglm.families.continuous import Gamma, Gaussian, InverseGaussian, Tweedie
from jaxglm.families.counts import NegativeBinomial, Poisson, QuasiPoisson
from jaxglm.families.density import Density
from jaxglm.families.links import Link, LinkName, as_link

__all__ = [
    "Binomial",
    "Density",
    "Family",
    "FamilyName",
    "Gamma",
    "Gaussian",
    "Hurdle",
    "InverseGaussian",
    "Link",
    "LinkName",
    "ModelledDispersion",
    "NegativeBinomial",
    "NegativeBinomial1",
    "Poisson",
    "QuasiBinomial",
    "QuasiPoisson",
    "Tweedie",
    "ZeroInflated",
    "ZeroTruncated",
    "as_family",
]

type FamilyName = Literal[
    "poisson",
    "quasipoisson",
    "negative_binomial",
    "negative_binomial1",
    "gaussian",
    "binomial",
    "quasibinomial",
    "gamma",
    "inverse_gaussian",
]

_NAMED_FAMILIES = (
    Poisson,
    QuasiPoisson,
    NegativeBinomial,
    NegativeBinomial1,
    Gaussian,
    Binomial,
    QuasiBinomial,
    Gamma,
    InverseGaussian,
)
_FAMILIES_BY_NAME: dict[str, type[Family]] = {family.keyword: family for family in _NAMED_FAMILIES}


def as_family(family: str | Family, link: str | Link | None = None, has_dispersion_formula: bool = False) -> Family:
    """Return the family that the `family=`, `link=` and `dispersion_formula=` options describe."""
    if has_dispersion_formula:
        base = as_family(family, link)
        if "zero" in base.predictor_links:
            raise ValueError(f"dispersion_formula= cannot be combined with a zero part, got family={base!r}.")
        return base if len(base.predictor_links) > 1 else ModelledDispersion(base)
    if isinstance(family, Family):
        check_definition(family)
        return family if link is None else family.replace(link=as_link(link))
    if isinstance(family, type) and issubclass(family, Family):
        raise ValueError(f"family must be an instance, not a class: write {family.__name__}(...).")
    if type(family).__module__.startswith("statsmodels."):
        name = type(family).__name__
        raise ValueError(f"family is a statsmodels object. Write family=jaxglm.{name}(), and pass link= as a string.")
    check_choice("family", family, _FAMILIES_BY_NAME)
    return _FAMILIES_BY_NAME[family](link=None if link is None else as_link(link))
