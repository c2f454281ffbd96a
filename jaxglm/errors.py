"""Exceptions, warnings, status codes and validation of common arguments."""

import inspect
import os
import warnings
from collections.abc import Callable, Collection, Sequence
from enum import IntEnum
from functools import wraps
from numbers import Integral, Real
from typing import Any, cast

import numpy as np

from jaxglm.spellings import get_equivalent, suggest_names

MAX_RESULT_ELEMENTS = 200_000_000  # 1.6 GB in float64


class DataError(ValueError):
    """The data are invalid for the model, or an array that a fit references has been modified.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.glm("y ~ 1", {"y": [-1, 2, 3]}, family="poisson")  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    jaxglm.errors.DataError: ...
    """


class FormulaError(ValueError):
    """The formula has invalid syntax, or uses an unsupported operator or function.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.glm("Days ~ (Sex", jg.datasets.load("quine"), family="poisson")  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    jaxglm.errors.FormulaError: ...
    """


class NoCovarianceError(ValueError):
    """The covariance of a matrix-free fit is unavailable, because the model has too many columns or collinear ones."""


class GLMWarning(UserWarning):
    """Base class of every warning from jaxglm.

    Examples
    --------
    >>> import warnings
    >>> import jaxglm as jg
    >>> with warnings.catch_warnings(action="ignore", category=jg.GLMWarning):
    ...     fit = jg.glm("y ~ g", {"y": [0, 0, 2, 3], "g": ["a", "a", "b", "b"]}, family="poisson")
    >>> fit.status
    'separation'
    """


class DataWarning(GLMWarning):
    """The data are valid but suspicious, such as a numeric column that was read as strings."""


class ConvergenceWarning(GLMWarning):
    """The solver stopped before it converged to the maximum of the likelihood."""


class SeparationWarning(GLMWarning):
    """The data are separated, so some coefficients have no finite maximum likelihood estimate."""


class BoundaryWarning(GLMWarning):
    """The maximum of the likelihood lies on the boundary of the family's range of valid means."""


class BatchWarning(GLMWarning):
    """Some of the folds, resamples or models of one call could not be fitted."""


class Status(IntEnum):
    """Termination status of a fit. The kernel returns the integer; other results report the name in lower case.

    Attributes
    ----------
    OK
        The solver converged.
    NOT_CONVERGED
        The solver reached the iteration limit.
    STALLED
        The solver cannot make progress: the line search failed, or the data or the solution are numerically invalid.
    RANK_DEFICIENT
        The model matrix does not have full column rank.
    SEPARATION
        Some coefficients have no finite estimate.
    BOUNDARY
        The maximum lies on the boundary of the family's range of valid means.

    Examples
    --------
    >>> Status(4).name
    'SEPARATION'
    """

    OK = 0
    NOT_CONVERGED = 1
    STALLED = 2
    RANK_DEFICIENT = 3
    SEPARATION = 4
    BOUNDARY = 5


def get_status_names(codes: np.ndarray) -> np.ndarray:
    """Return the lower-case `Status` name of each of `codes`."""
    return np.array([status.name.lower() for status in Status], object)[codes]


def emit_warning(message: str, category: type[GLMWarning]) -> None:
    """Emit a warning that is attributed to the first stack frame outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))


def format_list(items: Sequence[object] | np.ndarray, max_items: int = 5) -> str:
    """Join a prefix of `items` with commas, and append the count of the omitted items."""
    prefix = ", ".join(str(item) for item in items[:max_items])
    return prefix if len(items) <= max_items else f"{prefix} and {len(items) - max_items:,} more"


def check_keywords[Function: Callable[..., Any]](function: Function) -> Function:
    """Wrap `function` so that an unknown keyword raises TypeError with a correction or the jaxglm equivalent.

    Python's built-in suggestion uses only edit distance, so it would offer `dtype` for statsmodels' `cov_type`.
    """
    code = inspect.unwrap(function).__code__  # `inspect.signature` would trigger the lazy imports in annotations
    parameter_names = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self"}

    @wraps(function)
    def call_checked(*arguments: object, **options: object) -> object:
        for name in options.keys() - parameter_names:
            hint = get_equivalent("keyword", name) or suggest_names(name, sorted(parameter_names))
            raise TypeError(f"{function.__name__}() has no option {name!r}.{hint}")
        return function(*arguments, **options)

    return cast(Function, call_checked)


def check_count(option: str, value: object, minimum: int = 1) -> None:
    """Raise ValueError unless `value`, the argument for `option`, is an integer no smaller than the minimum."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{option} must be a whole number of at least {minimum}, not {value!r}.")


def check_result_size(request: str, element_count: float, advice: str) -> None:
    """Raise ValueError if `request` would allocate more than `MAX_RESULT_ELEMENTS` numbers."""
    if element_count > MAX_RESULT_ELEMENTS:
        raise ValueError(
            f"{request} requires {element_count:,.0f} numbers, and the limit is {MAX_RESULT_ELEMENTS:,}. {advice}"
        )


def check_level(level: object) -> None:
    """Raise ValueError unless the confidence level `level` is a real number in (0, 1)."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must lie between 0 and 1, as in level=0.95, not {level!r}.")


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    """Raise ValueError, with a hint if one applies, unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        hint = get_equivalent(option, value) or suggest_names(value, choices)
        raise ValueError(f"Unknown {option} {value!r}.{hint} The choices are {', '.join(map(repr, choices))}.")
