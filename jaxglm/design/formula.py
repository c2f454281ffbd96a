"""Expansion of a formula into its response, terms and offsets, in R's order and independently of the data."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxglm.design.limits import MAX_PRODUCTS, MAX_TERMS
from jaxglm.design.syntax import Node, check_nesting, create_name_node, parse_formula
from jaxglm.errors import FormulaError

_TERM_OPERATORS = {"+", "-", "*", "/", ":", "%in%"}

type Terms = dict[frozenset[str], None]  # an ordered set of terms, each a set of variable labels


class Formula(NamedTuple):
    """An expanded formula."""

    response: Node | None
    variables: tuple[Node, ...]  # those that the terms use
    terms: tuple[tuple[str, ...], ...]  # each as the labels of its variables
    offsets: tuple[Node, ...]
    has_intercept: bool
    warnings: tuple[str, ...]
    offset_counts: tuple[int, ...] = ()  # with several linear predictors, the number of `offsets` of each

    def compute_total_offset(
        self, terms: Sequence[np.ndarray], options: Sequence[np.ndarray], row_count: int
    ) -> np.ndarray | None:
        """Sum the offset() `terms` and the offset `options`, to shape (rows,) or (linear predictors, rows)."""
        if not self.offset_counts:
            return np.sum([*terms, *options], axis=0) if terms or options else None
        total = np.zeros((len(self.offset_counts), row_count))
        for predictor_index, values in zip(np.repeat(np.arange(len(total)), self.offset_counts), terms, strict=False):
            total[predictor_index] += values
        total[0] += sum(options)
        return total


def split_predictor_formulas(formula: str, names: Sequence[str], last_formula: str | None) -> list[str]:
    """Return a formula for each linear predictor in `names`, from `y ~ first | second` and `last_formula`.

    Without a `|`, a zero part has the terms of the count part, as in R's pscl, and any other part is constant.
    """
    _check_formula_type(formula)
    tree = parse_formula(formula)
    if tree.operator != "~" or (len(names) == 1 and last_formula is None):
        return [formula]
    sides, response = [tree.args[-1]], f"{tree.args[0].text} " if len(tree.args) == 2 else ""
    while sides[0].operator == "|":
        sides[:1] = sides[0].args
    texts = [side.text for side in sides]
    if last_formula is not None:
        _check_formula_type(last_formula)
        if (last_tree := parse_formula(last_formula)).operator != "~" or len(last_tree.args) != 1:
            raise FormulaError(f"dispersion_formula takes no response, as in '~ group', but is {last_formula!r}.")
        texts += ["1"] * (len(names) - len(texts) - 1) + [last_tree.args[0].text]
    if len(texts) > len(names):
        raise FormulaError(f"The formula has {len(texts)} parts, and this family has only {', '.join(names)}.")
    texts += [texts[0] if name == "zero" else "1" for name in names[len(texts) :]]
    return [f"{response}~ {text}" for text in texts]


def _check_formula_type(formula: str) -> None:
    if not isinstance(formula, str):
        raise FormulaError(f"The formula must be text such as 'y ~ x', not {type(formula).__name__}.")


def merge_formulas(formulas: Sequence[Formula]) -> Formula:
    """Return one formula with the variables and offsets of all `formulas`, and the terms of the first."""
    if len(formulas) == 1:
        return formulas[0]
    return formulas[0]._replace(
        variables=tuple({node.text: node for formula in formulas for node in formula.variables}.values()),
        offsets=tuple([*formula.offsets for formula in formulas]),
        warnings=tuple(dict.fromkeys([*formula.warnings for formula in formulas])),
        offset_counts=tuple(len(formula.offsets) for formula in formulas),
    )


def expand_formula(formula: str, columns: Iterable[str]) -> Formula:
    """Expand `formula` into terms, with `columns` as the candidates for a dot."""
    _check_formula_type(formula)
    return _expand_cached(
        formula, tuple(columns) if "." in formula and "." in parse_formula(formula).find_column_names() else ()
    )


@lru_cache(maxsize=256)
def _expand_cached(formula: str, columns: tuple[str, ...]) -> Formula:
    tree = parse_formula(formula)
    if tree.operator != "~" or sum(node.operator == "~" for node in tree.walk()) > 1:
        raise FormulaError("A formula needs exactly one '~', between the response and the terms: 'y ~ x + z'.")
    response = tree.args[0] if len(tree.args) == 2 else None
    response_columns = response.find_column_names() if response else []
    algebra = _TermAlgebra([name for name in columns if name not in response_columns])
    expanded = algebra.expand_terms(tree.args[-1])

    variable_indices = {label: index for index, label in enumerate(algebra.variables)}
    terms = [tuple(sorted(term, key=variable_indices.__getitem__)) for term in expanded]
    if response:
        check_nesting(response.depth)
        if (response.text,) in terms:
            terms.remove((response.text,))
            algebra.warnings.append(f"The response {response.text!r} was removed from the terms, as in R.")
    offsets = {label: node for label, node in algebra.variables.items() if node[:2] == ("call", "offset")}
    for term in terms:
        if len(term) > 1 and offsets.keys() & term:
            raise FormulaError(f"An offset cannot be part of an interaction, as in {':'.join(term)!r}.")
    terms = sorted((term for term in terms if term[0] not in offsets), key=len)
    used_labels = {*term for term in terms}
    variables = tuple(node for label, node in algebra.variables.items() if label in used_labels)
    return Formula(response, variables, tuple(terms), (*offsets.values(),), algebra.has_intercept, (*algebra.warnings,))


def _merge_terms(terms: Terms) -> Terms:
    return {frozenset().union(*terms): None}


class _TermAlgebra:
    """R's operators on sets of terms. The size limits are checked before each operation."""

    def __init__(self, dot_columns: Sequence[str]) -> None:
        self.dot_columns = dot_columns
        self.variables: dict[str, Node] = {}  # in order of appearance, which orders interaction names
        self.has_intercept = True
        self.warnings: list[str] = []
        self.product_count = 0

    def expand_terms(self, node: Node, is_added: bool = True) -> Terms:
        operations = []  # a long sum is a left-deep tree, which would exceed the recursion limit
        while node.operator in _TERM_OPERATORS and len(node.args) == 2:
            operations.append((node.value, node.args[1]))
            node = node.args[0]
        terms = self.expand_operand(node, is_added)
        for symbol, right in reversed(operations):
            terms = self.apply_operator(symbol, terms, self.expand_terms(right, is_added != (symbol == "-")))
        return terms

    def expand_operand(self, node: Node, is_added: bool) -> Terms:
        if node.kind == "constant":
            if node.value not in (0, 1):
                raise FormulaError(
                    f"{node.text} cannot be a term. Arithmetic goes inside I(), as in I(2 * x), "
                    "and an unusual column name goes in backticks."
                )
            self.has_intercept = is_added == node.value
            return self.create_main_effects([])
        if node.operator == "-":
            self.expand_terms(node.args[0], not is_added)
            return self.create_main_effects([])
        if node.operator == "^":
            return self.expand_power(node, is_added)
        if node.operator == "|":
            raise FormulaError(
                "A formula cannot have a '|' between terms: random effects are not supported, and two-part "
                "models are zeroinfl() and hurdle(). For a logical 'or', write I(a | b)."
            )
        if node.operator in ("(", "+"):
            return self.expand_terms(node.args[0], is_added)
        if node.operator and any(arg.operator == "+" for arg in node.args):
            raise FormulaError(f"{node.text!r} would be a single term. Put the intended expression inside I().")
        return self.create_main_effects(
            [create_name_node(name) for name in self.dot_columns] if node.text == "." else [node]
        )

    def create_main_effects(self, nodes: Sequence[Node]) -> Terms:
        self.check_size(len(nodes))
        for node in nodes:
            check_nesting(node.depth)
            if node[:2] == ("call", "cbind"):
                raise FormulaError(f"{node.text} can only be the response. Join terms with '+'.")
            self.variables.setdefault(node.text, node)
        return dict.fromkeys(frozenset([node.text]) for node in nodes)

    def expand_power(self, node: Node, is_added: bool) -> Terms:
        base, exponent = node.args
        if not (isinstance(exponent.value, float) and exponent.value >= 1 and exponent.value.is_integer()):
            raise FormulaError(f"Between terms, '^' requires a positive integer. For a power, write I({node.text}).")
        terms = power = self.expand_terms(base, is_added)
        if len(terms) == 1:
            self.warnings.append(
                f"As in R, the term {node.text} is just {base.text}. For a power, write I({node.text})."
            )
        for _ in range(min(int(exponent.value), len(terms)) - 1):
            power = self.apply_operator(":", terms, power)
        return power

    def apply_operator(self, symbol: str, left: Terms, right: Terms) -> Terms:
        match symbol:
            case "+":
                terms = left | right
            case "-":
                terms = {term: None for term in left if term not in right}
            case ":":
                terms = self.cross_terms(left, right)
            case "*":
                terms = left and left | right | self.cross_terms(left, right)
            case "/":
                terms = left and left | self.cross_terms(_merge_terms(left), right)
            case _:  # %in%
                terms = self.cross_terms(left, _merge_terms(right))
        self.check_size(len(terms))
        return terms

    def cross_terms(self, left: Terms, right: Terms) -> Terms:
        self.product_count += len(left) * len(right)
        self.check_size(0)
        return dict.fromkeys(first | second for first in left for second in right)

    def check_size(self, term_count: int) -> None:
        if term_count > MAX_TERMS or self.product_count > MAX_PRODUCTS:
            raise FormulaError(
                f"The formula expands beyond the limit of {MAX_TERMS:,} terms, or of {MAX_PRODUCTS:,} "
                "intermediate products. Use fewer variables or a lower order of interaction."
            )
