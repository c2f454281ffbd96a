"""A parser of R's expression grammar. Each node of the tree holds its text as R would deparse it.

Python's parser is no substitute: it lacks `%in%` and dotted names, reserves `class` and `lambda`,
and gives `^`, `&` and `|` other precedences.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple, NoReturn

from jaxglm.design.limits import MAX_FORMULA_LENGTH, MAX_NESTING
from jaxglm.errors import FormulaError

_NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
_TOKEN = re.compile(
    rf"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?L?)
    |(?P<name>{_NAME}(?:::{_NAME})?)
    |(?P<quoted>`(?:[^`\\]|\\.)+`)
    |(?P<text>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
    |(?P<symbol>%in%|%/%|%%|\*\*|[<>=!]=|\S)""",
    re.VERBOSE,
)
_ASCENDING_PRECEDENCE = ["~", "|", "&", "prefix!", "== != < > <= >=", "+ -", "* /", "%in% %% %/%", ":"]
_ASCENDING_PRECEDENCE += ["prefix+ prefix-", "^"]
_PRECEDENCE = {symbol: rank for rank, level in enumerate(_ASCENDING_PRECEDENCE, 1) for symbol in level.split()}
_PRECEDENCE["prefix~"] = _PRECEDENCE["~"]
_UNSPACED_OPERATORS = {"/", "^", ":", "%%", "%/%"}
_LOGICAL_CONSTANTS = {"TRUE": True, "True": True, "FALSE": False, "False": False}
_NUMERIC_CONSTANTS = {"Inf": float("inf"), "np.inf": float("inf"), "NA": float("nan")}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)")
_ESCAPED_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in "\\'\"`"}


class Node(NamedTuple):
    """A node of the expression tree."""

    kind: Literal["name", "constant", "call", "operator"]
    value: Any  # a float, bool or str for a constant, and otherwise the name of the column, function or operator
    text: str
    args: tuple[Node, ...] = ()
    keywords: tuple[str, ...] = ()  # one for each argument of a call, empty where it is positional
    depth: int = 1

    @property
    def operator(self) -> str | None:
        """The operator's symbol, or None for any other kind of node."""
        return self.value if self.kind == "operator" else None

    def walk(self) -> Iterator[Node]:
        """Yield this node and its descendants in pre-order."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending.extend(reversed(node.args))

    def find_column_names(self) -> list[str]:
        """Return the distinct column names in this expression, in order of appearance."""
        return list(dict.fromkeys(node.value for node in self.walk() if node.kind == "name"))


@lru_cache(maxsize=256)
def parse_formula(formula: str) -> Node:
    """Parse `formula` into an expression tree, or raise FormulaError."""
    if len(formula) > MAX_FORMULA_LENGTH:
        raise FormulaError(
            f"The formula has {len(formula):,} characters, and the limit is {MAX_FORMULA_LENGTH:,}. "
            "Write '.' for all the other columns."
        )
    parser = _Parser(formula)
    tree = parser.parse_expression()
    parser.expect("")
    return tree


def create_name_node(name: str) -> Node:
    """Return the node of the column `name`, with backticks in its text if R requires them."""
    is_syntactic = re.fullmatch(_NAME, name) and name not in _LOGICAL_CONSTANTS and name not in _NUMERIC_CONSTANTS
    return Node("name", name, name if is_syntactic else _quote_text(name, "`"))


def _quote_text(text: str, quote: str) -> str:
    return quote + text.replace("\\", "\\\\").replace(quote, "\\" + quote) + quote


def _unquote_text(literal: str) -> str:
    def decode_escape(match: re.Match[str]) -> str:
        if len(match[1]) > 1:
            return chr(int(match[1][1:], 16))
        if match[1] not in _ESCAPED_CHARACTERS:
            raise FormulaError(f"{literal} has the unknown escape {match[0]}. Write a backslash as \\\\.")
        return _ESCAPED_CHARACTERS[match[1]]

    return _ESCAPE.sub(decode_escape, literal[1:-1])


def format_number(value: float) -> str:
    """Format `value` as R does: 15 significant digits, in scientific notation where that is shorter."""
    if not abs(value) < float("inf"):
        return {"inf": "Inf", "-inf": "-Inf", "nan": "NA"}[str(value)]
    mantissa, exponent = f"{value:.14e}".split("e")
    mantissa = mantissa.rstrip("0").rstrip(".")
    decimals = max(len(mantissa.partition(".")[2]) - int(exponent), 0)
    return min(f"{value + 0.0:.{decimals}f}", f"{mantissa}e{exponent}", key=len)


def check_nesting(depth: int) -> None:
    """Raise FormulaError if `depth` exceeds `MAX_NESTING`."""
    if depth > MAX_NESTING:
        raise FormulaError(
            f"The formula nests brackets, calls and operators beyond the limit of {MAX_NESTING} levels. "
            "Compute that part as a column of the data."
        )


def _create_operator_node(symbol: str, text: str, *args: Node) -> Node:
    return Node("operator", symbol, text, args, depth=1 + max(arg.depth for arg in args))


def _mark_contrast_name(args: list[Node], keywords: list[str]) -> list[Node]:
    """Mark the contrast among the `args` of C() as a constant, so that `sum` in C(g, sum) is not read as a column."""
    unnamed = [index for index, keyword in enumerate(keywords) if not keyword]
    indices = [index for index, keyword in enumerate(keywords) if keyword in ("contr", "contrast")]
    indices = indices or (unnamed[:1] if "x" in keywords else unnamed[1:2])
    return [arg._replace(kind="constant") if i in indices and arg.kind == "name" else arg for i, arg in enumerate(args)]


class _Token(NamedTuple):
    kind: str | None
    text: str
    start: int


class _Parser:
    """A precedence-climbing parser over a stack of tokens."""

    def __init__(self, formula: str) -> None:
        self.formula = formula
        tokens = [_Token(m.lastgroup, "^" if m[0] == "**" else m[0], m.start()) for m in _TOKEN.finditer(formula)]
        self.tokens = [_Token("end", "", len(formula)), *reversed(tokens)]
        self.depth = 0

    def accept(self, symbol: str) -> bool:
        return self.tokens[-1].text == symbol and bool(self.tokens.pop())

    def expect(self, symbol: str) -> None:
        if not self.accept(symbol):
            self.raise_unexpected(self.tokens[-1])

    def raise_unexpected(self, token: _Token) -> NoReturn:
        context = self.formula[max(token.start - 40, 0) : token.start].strip()
        if token.kind == "end":
            raise FormulaError(f"The formula ends unexpectedly after {context!r}: a term or a bracket is missing.")
        raise FormulaError(
            f"The formula has an unexpected {token.text!r} after {context!r}. Terms are joined by '+', "
            "and a column name with spaces or symbols goes in backticks, as in `claim count`."
        )

    def parse_expression(self, min_precedence: int = 1) -> Node:
        self.depth += 1
        check_nesting(self.depth)
        left = self.parse_operand()
        while self.tokens[-1].kind == "symbol" and _PRECEDENCE.get(self.tokens[-1].text, 0) >= min_precedence:
            symbol = self.tokens.pop().text
            right = self.parse_expression(_PRECEDENCE[symbol] + (symbol != "^"))  # ^ is right-associative
            space = "" if symbol in _UNSPACED_OPERATORS else " "
            left = _create_operator_node(symbol, space.join((left.text, symbol, right.text)), left, right)
        self.depth -= 1
        return left

    def parse_operand(self) -> Node:
        kind, text, _ = token = self.tokens.pop()
        if kind == "number":
            value = float(text.removesuffix("L"))
            return Node("constant", value, format_number(value))
        if kind == "text":
            string = _unquote_text(text)
            return Node("constant", string, _quote_text(string, '"'))
        if kind == "quoted":
            return create_name_node(_unquote_text(text))
        if kind == "name":
            if self.accept("("):
                return self.parse_call(text, ")")
            constant = _LOGICAL_CONSTANTS.get(text, _NUMERIC_CONSTANTS.get(text))
            return create_name_node(text) if constant is None else Node("constant", constant, text)
        if text == "[":
            return self.parse_call("c", "]")
        if text == "(":
            inner = self.parse_expression()
            self.expect(")")
            return _create_operator_node("(", f"({inner.text})", inner)
        if f"prefix{text}" not in _PRECEDENCE:
            self.raise_unexpected(token)
        inner = self.parse_expression(_PRECEDENCE[f"prefix{text}"] + 1)
        return _create_operator_node(text, text + inner.text, inner)

    def parse_call(self, function: str, closing_bracket: str) -> Node:
        args: list[Node] = []
        keywords = []
        while not self.accept(closing_bracket):
            if args:
                self.expect(",")
            is_named = self.tokens[-1].kind == "name" and self.tokens[-2].text == "="
            keywords.append(self.tokens.pop().text if is_named else "")
            if is_named and keywords.count(keywords[-1]) > 1:
                raise FormulaError(f"{function}() is given the argument {keywords[-1]} twice.")
            if is_named:
                self.expect("=")
            args.append(self.parse_expression())
        if function == "Q":  # patsy's equivalent of backticks
            if len(args) != 1 or args[0].kind != "constant" or not (args[0].value and isinstance(args[0].value, str)):
                raise FormulaError("Q() takes one column name in quotes, as in Q('claim count').")
            return create_name_node(args[0].value)
        if function.removeprefix("stats::") == "C":
            args = _mark_contrast_name(args, keywords)
        argument_texts = (f"{key} = {arg.text}" if key else arg.text for key, arg in zip(keywords, args, strict=True))
        depth = 1 + max((arg.depth for arg in args), default=0)
        return Node("call", function, f"{function}({', '.join(argument_texts)})", tuple(args), tuple(keywords), depth)
