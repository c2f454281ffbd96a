"""Evaluation of a formula's variables on a table. Only the functions in `FUNCTIONS` can be called."""

import inspect
from collections.abc import Callable
from functools import cache
from keyword import iskeyword

import numpy as np

from jaxglm.design.call import Call, Contrast, TransformState, Value
from jaxglm.design.columns import Column, Factor, find_missing, find_nonfinite
from jaxglm.design.frames import Table, raise_for_infinite, raise_for_rows
from jaxglm.design.functions import FUNCTIONS
from jaxglm.design.hints import explain_unknown_function
from jaxglm.design.syntax import Node
from jaxglm.errors import DataError, FormulaError

_NAMED_CONSTANTS = {"T": True, "F": False, "pi": np.pi, "np.pi": np.pi}  # unless a column has the name
_NAMESPACES = ("np.", "numpy.", "splines::", "stats::", "base::")
_R_ARGUMENT_NAMES = {"from_": "from", "boundary_knots": "Boundary.knots", "ordered_result": "ordered_result"}
_NAMED_PARAMETER_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_get_signature = cache(inspect.signature)


def remove_namespace(name: str) -> str:
    """Return the function `name` without a prefix such as `np.` or `stats::`."""
    return next((name.removeprefix(prefix) for prefix in _NAMESPACES if name.startswith(prefix)), name)


def match_arguments[T](call: Call, function: Callable[..., object], values: list[T]) -> tuple[list[T], dict[str, T]]:
    """Bind `values` to the parameters of `function` as R does: by name first, then the others in order."""
    signature = _get_signature(function)
    parameters = list(signature.parameters.values())[1:]
    names = [parameter.name for parameter in parameters if parameter.kind in _NAMED_PARAMETER_KINDS]
    args: list[T] = []
    options: dict[str, T] = {}
    for keyword, value in zip(call.node.keywords or [""] * len(values), values, strict=True):
        name = keyword.replace(".", "_").lower() + "_" * iskeyword(keyword)
        if not keyword:
            args.append(value)
        elif name in names:
            options[name] = value
        else:
            listing = ", ".join(_R_ARGUMENT_NAMES.get(name, name.replace("_", ".")) for name in names) or "none"
            call.raise_error(f"it has no argument {keyword!r} (named arguments: {listing})")
    positional = [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    first_named_index = next((index for index, name in enumerate(positional) if name in options), len(args))
    remaining = [name for name in positional[first_named_index:] if name not in options]
    if len(args[first_named_index:]) > len(remaining):
        call.raise_error("too many positional arguments")
    args, options = args[:first_named_index], options | dict(zip(remaining, args[first_named_index:], strict=False))
    try:
        signature.bind(call, *args, **options)
    except TypeError as error:
        call.raise_error(str(error))
    return args, options


class Scope:
    """The evaluation context of the data of a fit, or of new data if given the `transform_state` of the fit."""

    def __init__(
        self, table: Table, frequencies: np.ndarray | None = None, transform_state: TransformState | None = None
    ) -> None:
        self.table = table
        self.frequencies = frequencies
        self.transform_state = {} if transform_state is None else transform_state
        self.is_new_data = transform_state is not None
        self.columns: dict[str, Column] = {}

    def evaluate_variable(self, node: Node) -> Column:
        """Evaluate `node`, which must give a value for each row."""
        if node.kind == "name":
            return self.get_column(node.value)
        with np.errstate(all="ignore"):  # `check_finite` reports the rows instead
            value = self.evaluate(node)
        if isinstance(value, np.ndarray | Factor):
            return value
        if node.value == "offset" and isinstance(value, float):
            return np.full(len(self.table), value)
        raise FormulaError(f"{node.text} does not give a value for each row, so it cannot be a variable.")

    def get_column(self, name: str) -> Column:
        """Return the column `name`, which is read from the table once."""
        if name not in self.columns:
            self.columns[name] = self.table.read_column(name, DataError if self.is_new_data else FormulaError)
        return self.columns[name]

    def evaluate(self, node: Node) -> Value:
        """Evaluate any expression `node`."""
        if node.kind == "constant":
            return node.value
        call = Call(node, len(self.table), self.frequencies, self.transform_state, self.is_new_data)
        if node.kind == "name":
            if node.value in _NAMED_CONSTANTS and call.memoize_state(lambda: node.value not in self.table.names):
                return _NAMED_CONSTANTS[node.value]
            return self.get_column(node.value)

        name = remove_namespace(node.value)
        if name not in FUNCTIONS:
            hint = explain_unknown_function(name, node.text, FUNCTIONS)
            raise FormulaError(f"Formulas have no function {node.value!r}. {hint}")
        values = [self.evaluate(arg) for arg in node.args]
        if name != "C" and any(isinstance(value, Contrast) for value in values):
            call.raise_error("a contrast can only be the second argument of C()")
        if node.value.startswith(("np.", "numpy.")) and name in ("min", "max", "mean", "log") and len(values) > 1:
            call.raise_error(f"the second argument has another meaning in NumPy; for R's meaning write {name}()")
        args, options = match_arguments(call, FUNCTIONS[name], values)
        return FUNCTIONS[name](call, *args, **options)

    def find_missing_rows(self, node: Node, value: Column) -> np.ndarray:
        """Return the mask of the rows in which `value` is missing because an input is, or through an NA in `node`."""
        is_missing = find_missing(value)
        if node.kind == "name" or not is_missing.any() or any(descendant.text == "NA" for descendant in node.walk()):
            return is_missing
        input_masks = [find_missing(self.columns[name]) for name in node.find_column_names() if name in self.columns]
        return is_missing & np.any(input_masks, axis=0)

    def check_finite(self, node: Node, value: Column, row_mask: np.ndarray) -> None:
        """Raise DataError if the `value` of `node` is infinite or missing in any row of `row_mask`."""
        is_invalid = find_nonfinite(value) & row_mask
        if not is_invalid.any():
            return
        for name in node.find_column_names():
            if isinstance(column := self.columns.get(name), np.ndarray):
                raise_for_infinite(is_invalid & np.isinf(column), self.table.labels, name)
        problem = "has no level" if isinstance(value, Factor) else "is infinite or undefined"
        advice = f"Check {' and '.join(map(repr, node.find_column_names())) or 'it'} there, or change the term."
        raise_for_rows(is_invalid, self.table.labels, f"{node.text} {problem}", advice)
