"""Hints for an unknown name: spelling corrections, and the jaxglm equivalents of names from R and statsmodels."""

import re
from collections.abc import Iterable

_MIN_LENGTH_FOR_TWO_EDITS = 8

# By option, then by space-separated spellings. "keyword" holds the names of keyword arguments.
_EQUIVALENTS = {
    "family": {
        "nbinom2 nb nb2 negbin negbinom nbinom negbinomial negative_binomial2 glm.nb": (
            "Write family='negative_binomial'."
        ),
        "nbinom1 nb1": "Write family='negative_binomial1'.",
        "normal ols lm": "Write family='gaussian'.",
        "logistic logit bernoulli": "Write family='binomial'.",
        "probit": "Write family='binomial', link='probit'.",
        "zip zipoisson ZeroInflatedPoisson": "Call jaxglm.zeroinfl(..., family='poisson').",
        "zinb zinegbin ZeroInflatedNegativeBinomialP": "Call jaxglm.zeroinfl(..., family='negative_binomial').",
        "truncated_poisson ztpoisson": "Write family=jaxglm.ZeroTruncated('poisson').",
        "truncated_nbinom2 ztnegbin": "Write family=jaxglm.ZeroTruncated('negative_binomial').",
        "geometric": "Write family=jaxglm.NegativeBinomial(theta=1).",
        "tweedie": "The Tweedie family needs its power: write family=jaxglm.Tweedie(power=1.5).",
        "quasi": "Write family='quasipoisson' or 'quasibinomial', or subclass jaxglm.Family for another variance.",
        "beta betabinomial genpois compois lognormal": "It is not built in: define it by subclassing jaxglm.Density.",
    },
    "link": {
        "inverse_power reciprocal": "Write link='inverse'.",
        "inverse_squared": "Write link='1/mu^2'.",
        "loglog logc cauchit cauchy power softplus": "It is not built in: define it with jaxglm.Link.of.",
    },
    "type": {
        "nonrobust const": "Leave type= out for the model-based covariance.",
        "robust sandwich HC": "The sandwich covariances are type='HC0' to 'HC3'.",
        "cluster": "Pass the column as cluster=.",
        "linear": "The linear predictor is predict(type='link').",
        "mean": "The mean is predict(type='response').",
        "prob": "Call probabilities() for the distribution of the response.",
    },
    "keyword": {
        "cov_type": "Choose the covariance after the fit, as in fit.summary(type='HC0').",
        "cov_kwds groups": "Pass clusters after the fit, as in fit.summary(cluster='site').",
        "ziformula exog_infl": "Call jaxglm.zeroinfl('y ~ count terms | zero terms', ...).",
        "dispformula": "Write dispersion_formula=.",
        "dist": "Write family=.",
        "var_weights sample_weight": "Write weights=.",
        "freq_weights": "Write frequencies=.",
        "newdata exog": "Pass the new data as the first argument.",
        "se_fit": "Write se=True.",
        "conf_level": "Write level=.",
        "random_state rng": "Write seed=.",
        "subset": "Select the rows of the data before the call.",
        "na_action missing": "Rows with a missing value are always dropped.",
        "init_theta": "Theta needs no starting value. To fix it, write family=jaxglm.NegativeBinomial(theta=2).",
    },
}


def _normalize_name(name: object) -> str:
    """Return `name` case-folded, without separators or a trailing `()`."""
    return re.sub(r"[\s._-]|\(\)$", "", str(name)).casefold()


def get_equivalent(option: str, spelling: object) -> str:
    """Return a sentence with the call that corresponds to another package's `spelling`, or an empty string."""
    for spellings, hint in _EQUIVALENTS.get(option, {}).items():
        if _normalize_name(spelling) in map(_normalize_name, spellings.split()):
            return f" {hint}"
    return ""


def _is_within_edits(first: str, second: str, max_edits: int) -> bool:
    """Return whether the Damerau-Levenshtein distance is at most `max_edits`."""
    if first == second or abs(len(first) - len(second)) > max_edits or not max_edits:
        return first == second
    start = next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
    if start is None:  # one is a prefix of the other
        return True
    first, second = first[start:], second[start:]
    remainders = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    if first[:2] == second[1::-1]:
        remainders.append((first[2:], second[2:]))
    return any(_is_within_edits(*pair, max_edits - 1) for pair in remainders)


def _is_misspelling(typed: str, name: str) -> bool:
    """Return whether `typed` is a plausible misspelling of `name`. Both are normalised."""
    if re.findall(r"\d+", typed) != re.findall(r"\d+", name):  # HC4 is not a misspelling of HC3
        return False
    if typed[:1] != name[:1]:  # short names that differ in the first letter are unrelated: max, tax
        return len(typed) > 4 and _is_within_edits(typed, name, 1)
    return _is_within_edits(typed, name, 2 if len(typed) >= _MIN_LENGTH_FOR_TWO_EDITS else 1)


def suggest_names(word: object, names: Iterable[str]) -> str:
    """Return a sentence that offers the `names` of which `word` may be a misspelling, or an empty string."""
    typed, normalized = _normalize_name(word), {name: _normalize_name(name) for name in names}
    matches = [name for name, key in normalized.items() if key == typed]
    matches = matches or [name for name, key in normalized.items() if _is_misspelling(typed, key)]
    return f" Did you mean {' or '.join(map(repr, matches[:3]))}?" if matches else ""
