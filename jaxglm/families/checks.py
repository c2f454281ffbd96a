"""Validation of family parameters and of user-defined families, before an error can surface in a compiled loop."""

from annotationlib import Format
from collections.abc import Callable
from inspect import signature

import jax
import numpy as np

from jaxglm.arrays import AnyArray
from jaxglm.families.base import Family

_ABSTRACT_VECTOR = jax.ShapeDtypeStruct((3,), np.float32)


def validate_parameter(
    name: str, value: AnyArray, is_valid: Callable[[np.ndarray], np.ndarray], requirement: str
) -> AnyArray:
    """Return `value` as a float or a new float array. Raise ValueError, citing `requirement`, unless `is_valid`.

    A traced value cannot be checked. In an array, NaN marks a model without a value, which `glm_many` checks.
    """
    if value is None or isinstance(value, jax.core.Tracer):
        return value
    with jax.transfer_guard("allow"):
        values = np.asarray(value)
    if values.dtype.kind not in "fiu" or not (is_valid(values) | (np.isnan(values) & (values.ndim > 0))).all():
        raise ValueError(f"{name} must be {requirement}, not {value!r}.")
    if not values.ndim:
        return float(values)
    return value.astype(float) if hasattr(value, "reindex") else values.astype(float)  # a Series keeps its index


def check_definition(family: Family) -> None:
    """Raise TypeError if a user-defined `family` lacks a parameter or method, or a method is not elementwise JAX."""
    class_name = type(family).__name__
    if type(family).__module__.startswith(f"{__package__}.") and class_name not in ("Family", "Density"):
        return
    for name in family.parameters:
        if not hasattr(family, name):
            raise TypeError(f"{class_name} requires a value for parameter {name!r}: write {class_name}({name}=...).")
    for name, arguments in family.required_methods.items():
        method, expected_signature = getattr(family, name), f"{name}(self, {', '.join(arguments)})"
        try:
            signature(method, annotation_format=Format.STRING).bind(*arguments)
        except TypeError:
            raise TypeError(f"{class_name} must define {expected_signature}, with exactly those arguments.") from None
        try:
            with jax.numpy_dtype_promotion("standard"):
                # The lambda hides the method's annotations from JAX: their names may exist only for type checkers.
                result = jax.eval_shape(
                    lambda vectors, method=method: method(*vectors), [_ABSTRACT_VECTOR] * len(arguments)
                )
        except NotImplementedError:
            raise TypeError(f"{class_name} must define {expected_signature}.") from None
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"JAX cannot differentiate {class_name}.{name}. Use jax.numpy and jax.scipy instead of math, NumPy and "
                "SciPy, and jnp.where instead of `if`."
            ) from error
        if getattr(result, "shape", None) != _ABSTRACT_VECTOR.shape:
            raise TypeError(f"{class_name}.{name} must return one value for each row, not a sum or a constant.")
