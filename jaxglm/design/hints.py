"""Suggested replacements for functions that formulas do not support."""

from collections.abc import Collection

from jaxglm.spellings import suggest_names

_SPLINES = "Unpenalised regression splines are available: ns(x, df = 4) or bs(x, df = 5)."
_HINTS_BY_NAMES = {
    "lag lead shift diff L D cumsum cumprod cummax cummin rank order sort rev rollmean": (
        "Its value depends on other rows, so compute it as a column of the data first."
    ),
    "s lo loess pspline pb ps cs smooth.spline": f"Penalised and local smoothers are not supported. {_SPLINES}",
    "te ti t2": "Penalised smoothers are not supported. An unpenalised tensor product is ns(x, 4) * ns(z, 4).",
    "cr rcs nsk": "For a natural (restricted) cubic spline with k knots, write ns(x, df = k - 1).",
    "cc": "Cyclic splines are not supported. For a period of 12, write sin(2 * pi * x / 12) + cos(2 * pi * x / 12).",
    "polym": "For a polynomial in two variables, write out its terms, as in poly(x, 2) + poly(z, 2) + x:z.",
    "pol": "For the powers of x, write poly(x, 2, raw = TRUE).",
    "strata": "For an intercept in each stratum, write factor(g). Conditional likelihoods are not supported.",
    "cluster": "For cluster-robust standard errors, fit without this term and call fit.summary(cluster='g').",
    "Surv": "Censored responses are not supported. For event rates, use family='poisson' with exposure=.",
    "Error re random": "Random effects are not supported. For fixed effects, write factor(g).",
    "weights": "Pass weights= or frequencies= to the fitting function.",
    "exposure": "Write offset(log(t)), or pass exposure= to the fitting function.",
    "logit qlogis": "Write log(p / (1 - p)).",
    "expit plogis invlogit sigmoid": "Write I(1 / (1 + exp(-x))).",
    "ln": "The natural logarithm is log(x).",
    "log1m": "Write log1p(-x).",
    "exp2": "Write I(2^x).",
    "sqr": "Did you mean 'sqrt'? For a square, write I(x^2).",
    "pow": "Write I(x^p).",
    "mod": "Write I(x %% m).",
    "clip": "Write pmin(pmax(x, lower), upper).",
    "std": "sd(x) divides by n - 1, and standardize(x) scales by the standard deviation that divides by n.",
    "var": "The sample variance is sd(x)^2.",
    "range": "Write c(min(x), max(x)).",
    "centre": "Write center(x).",
    "standardise zscore": "Write standardize(x), which divides the variance by n, or scale(x), which uses n - 1.",
    "if_else fifelse": "Write ifelse(test, yes, no).",
    "isnan isna isnull is.nan": "is.na(x) is true for NaN and for missing values.",
    "isin": "Write I(x %in% c('a', 'b')).",
    "as.double float": "Write as.numeric(x).",
    "int": "Write as.integer(x).",
    "as.ordered": "Write ordered(x).",
    "as.logical": "For a number, write I(x != 0).",
    "droplevels": "Levels without rows are dropped automatically, so remove the call.",
    "as.Date as.POSIXct": "Parse the column first, as with pandas.to_datetime. Then as.numeric(x) is days since 1970.",
    "qcut ntile cut2": "For quartiles, write cut(x, quantile(x), include.lowest = TRUE).",
    "Helmert Diff contr.helmert contr.sdif contr.poly contr.SAS": (
        "The available contrasts are C(g, contr.treatment), C(g, contr.sum), C(g, contr.poly) and C(g, contr.SAS)."
    ),
    "expm": "Matrix functions are not supported.",
}
_HINTS = {name: hint for names, hint in _HINTS_BY_NAMES.items() for name in names.split()}
_MIN_FUZZY_LENGTH = 5  # a shorter name with one edit is usually another function: lag and log, cot and cut


def _is_plausible_typo(name: str, function: str) -> bool:
    name, function = name.casefold(), function.casefold()
    if name == function:
        return len(name) > 1
    if len(function) < _MIN_FUZZY_LENGTH:
        return len(name) > 3 and sorted(name) == sorted(function)
    return name[0] == function[0] and abs(len(name) - len(function)) <= 1


def explain_unknown_function(name: str, call_text: str, functions: Collection[str]) -> str:
    """Return advice on the unsupported function `name`: an equivalent, or a similar name among `functions`."""
    if name in _HINTS:
        return _HINTS[name]
    candidates = [function for function in functions if name and _is_plausible_typo(name, function)]
    return f"{suggest_names(name, candidates)} Compute {call_text} as a column of the data.".lstrip()
