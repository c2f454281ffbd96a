"""Formulas against R's model matrices, and the errors that they raise."""

import json
import pickle
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxglm.design import read_formula
from jaxglm.design.functions import FUNCTIONS
from jaxglm.errors import DataError, DataWarning, FormulaError

DATA_DIRECTORY = Path(__file__).parent / "data"
CASES = [json.loads(line) for line in (DATA_DIRECTORY / "matrices.jsonl").read_text().splitlines()]
DATA = pd.read_csv(DATA_DIRECTORY / "data.csv")
DATA["grade"] = pd.Categorical(DATA["grade"], ["low", "mid", "high", "top"], ordered=True)


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["formula"])


def build_matrix(formula, data=DATA):
    return read_formula(formula, data).design.to_dense()


def assert_projections_close(columns, expected):
    rows = np.arange(1, len(columns) + 1)
    actual = np.array([np.sin(rows), np.sqrt(rows)]) @ columns.reshape(len(rows), -1)
    assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)


@parametrize_cases(CASES)
def test_names_terms_and_values_match_r(case):
    observations = read_formula(case["formula"], DATA)
    design = observations.design
    assert list(design.names) == case["names"]
    assert [term.label for term in design.terms] == ["(Intercept)"] * design.has_intercept + case["terms"]
    numbered = enumerate(design.terms, start=not design.has_intercept)
    assert [number for number, term in numbered for _ in design.names[term.columns]] == case["assign"]
    assert_projections_close(design.to_dense(), case["matrix"])
    assert_projections_close(observations.response.values, case["response"])
    if case["offset"]:
        assert_projections_close(observations.offset, case["offset"])


@parametrize_cases(CASES)
def test_a_single_row_is_encoded_as_in_the_fit_after_pickling(case):
    observations = pickle.loads(pickle.dumps(read_formula(case["formula"], DATA)))
    for row in (0, 5):
        new = {name: [value] for name, value in DATA.iloc[observations.row_indices[row]].drop("y").items()}
        assert_allclose(observations.encode(new).matrix[0], observations.design.to_dense()[row], atol=1e-12)


@parametrize_cases([case for case in CASES if "wider" in case])
def test_bases_extend_beyond_the_data_as_in_r(case):
    observations = read_formula(case["formula"], DATA)
    new = observations.encode(DATA.assign(x=2 * DATA.x, z=2 * DATA.z).iloc[observations.row_indices])
    assert_projections_close(new.matrix, case["wider"])


@parametrize_cases(CASES)
def test_frequencies_give_the_columns_of_the_repeated_rows(case):
    counts = np.where(DATA.k == 5, 0, np.arange(len(DATA)) % 3 + 1)
    weighted = read_formula(case["formula"], DATA, frequencies=counts)
    repeated = read_formula(case["formula"], DATA.loc[DATA.index.repeat(counts)])
    assert weighted.design.names == repeated.design.names
    expanded = weighted.design.to_dense().repeat(weighted.frequencies.astype(int), axis=0)
    assert_allclose(expanded, repeated.design.to_dense(), atol=1e-11)


@pytest.mark.parametrize(
    ("python", "r"),
    [
        ("C(k) + np.log(z) + I(x**2)", "factor(k) + log(z) + I(x^2)"),
        ("(a + x + z)**2", "(a + x + z)^2"),
        ("C(a, Treatment(reference='mid'))", "relevel(a, 'mid')"),
        ("C(k, Treatment(3))", "relevel(factor(k), '3')"),
        ("C(a, Treatment) + C(grade, Treatment())", "a + factor(grade, ordered = FALSE)"),
        ("C(a, contr.treatment) + C(k, contr.treatment, base = 2)", "a + relevel(factor(k), 2)"),
        ("C(k, contr.treatment(5, base = 3)) + C(a, base = 3)", "relevel(factor(k), 3) + relevel(a, 'mid')"),
        ("C(a, Sum) + C(k, Sum())", "C(a, contr.sum) + C(k, sum)"),
        ("C(a, Sum(omit='hi'))", "C(factor(a, c('lo', 'mid', 'hi')), sum)"),
        ("Q('my var') + log(Q(\"dose.mg\"))", "`my var` + log(dose.mg)"),
        ("C(a, levels=['mid', 'lo', 'hi'])", "factor(a, c('mid', 'lo', 'hi'))"),
        ("np.where((x > 0) & flag, z, 0) + poly(x, 2, raw=True)", "I(z * (x > 0) * flag) + x + I(x^2)"),
    ],
)
def test_python_and_patsy_syntax_gives_the_matrix_of_the_r_equivalent(python, r):
    assert_array_equal(build_matrix(f"y ~ {python}"), build_matrix(f"y ~ {r}"))


def test_a_one_sided_formula_has_no_response():
    observations = read_formula("~ a + x", DATA, needs_response=False)
    assert observations.response is None
    assert_array_equal(observations.design.to_dense(), build_matrix("y ~ a + x"))
    with pytest.raises(FormulaError, match="no response"):
        read_formula("y ~ x", DATA, needs_response=False)


def test_the_expansion_of_a_dot_is_not_cached_across_frames():
    assert read_formula("y ~ .", DATA[["y", "x"]]).design.names == ("(Intercept)", "x")
    assert read_formula("y ~ .", DATA[["y", "z"]]).design.names == ("(Intercept)", "z")


@pytest.mark.parametrize(
    ("formula", "message"), [("y ~ x + x^2", r"I\(x\^2\)"), ("y ~ x + y", "removed from the terms")]
)
def test_terms_that_r_ignores_get_a_warning(formula, message):
    with pytest.warns(DataWarning, match=message):
        assert read_formula(formula, DATA).design.names == ("(Intercept)", "x")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x + z", "exactly one '~'"),
        ("~ x", "needs a response"),
        ("y ~ x +", "ends unexpectedly"),
        ("y ~ my var", "backticks"),
        ("y ~ x | z", "'|'"),
        ("y ~ x + (1 | a)", "random effects"),
        ("y ~ 2 * x", "I(2 * x)"),
        ("y ~ z + x > 0", "inside I()"),
        ("y ~ Grade", "Did you mean 'grade'"),
        ("y ~ sqr(z)", "Did you mean 'sqrt'"),
        ("y ~ eval('1')", "no function 'eval'"),
        ("y ~ I(x * DATA)", "no column 'DATA'"),
        ("y ~ C(a, Helmert)", "available contrasts"),
        ("y ~ C(a, contr.sum(4))", "the factor has 3"),
        ("y ~ C(a, sum, base = 2)", "only to contr.treatment"),
        ("y ~ C(a, sum, 1)", "how.many"),
        ("y ~ log(Sum())", "second argument of C()"),
        ("y ~ Q(x)", "in quotes"),
        ("y ~ I(x - mean(x, TRUE))", "na.rm = TRUE"),
        ("y ~ I(x - np.max(x, 0))", "another meaning in NumPy"),
        ("y ~ I(x - quantile(x, 0.5, type = 10))", "from 1 to 9"),
        ("y ~ cut(k, seq(0, 6, -3))", "wrong sign"),
        ("y ~ cut(k, seq(0, 6, 0))", "its length"),
        ("y ~ cut(k, seq(0, 6, 3, 3))", "at most three"),
        ("y ~ cut(k, seq(0, 6, len = 3))", "from, to, by, length.out"),
        ("y ~ factor(k, 1:5, 1:5, TRUE)", "ordered = TRUE"),
        ("y ~ interaction(a, b, TRUE)", "name drop"),
        ("y ~ poly(x, 2, raw = 1)", "raw must be TRUE or FALSE, got 1"),
        ("y ~ poly(x, 1.5)", "degree must be an integer from 1 to 100, got 1.5"),
        ("y ~ round(x, 1, 2)", "too many"),
        ("y ~ I(a %in% 9007199254740993)", "write it as text"),
        ("y ~ I(a == 'l\\o')", "unknown escape"),
        ("cbind(failures = k, successes = y) ~ x", "no argument 'failures'"),
        ("y ~ ns(x, 1001)", "from 1 to 1,000"),
        ("y ~ bs(x, knots = seq(-1, 1, length.out = 998))", "1,001 columns"),
        ("y ~ poly(x, degre=2)", "degre"),
        ("y ~ poly(x, 2, degree=2, degree=3)", "twice"),
        ("y ~ log(poly(x, 2))", "single column"),
        ("y ~ relevel(a, 'low')", "not among the levels"),
        ("y ~ a:offset(x)", "interaction"),
        ("y ~ cbind(x, z)", "only be the response"),
        ("poly(y, 2) ~ x", "one column"),
    ],
)
def test_an_invalid_formula_raises_formula_error_with_advice(formula, message):
    with pytest.raises(FormulaError, match=re.escape(message)):
        read_formula(formula, DATA)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ log(x)", "log(x) is infinite or undefined in 13 rows (0, 1, 3,"),
        ("y ~ I(sqrt(x) > 1)", "Check 'x'"),
        ("y ~ poly(log(k - 1), 2)", "Check 'k'"),
        ("y ~ cut(k, c(1, 3, 5))", "has no level"),
        ("y ~ I(x * 1e200):I(z * 1e200)", "overflow"),
        ("y ~ poly(k, 5)", "distinct values, 5"),
        ("y ~ ns(pmax(k, 4), 4)", "lower df"),
        ("y ~ I(x - mean(gappy, na.rm = FALSE))", "na.rm is FALSE"),
        ("y ~ I(x - min(log(k - 1)))", "infinite or undefined"),
        ("y ~ relevel(cut(k, c(-1, 0, 2, 5)), 1)", "'(-1,0]' has no rows"),
        ("y ~ log(a)", "'a' must hold numbers"),
        ("y ~ I(a < 'mid')", "'a' must hold numbers"),
        ("y ~ factor(k > 0)", "single level 'TRUE'"),
    ],
)
def test_a_term_that_is_invalid_for_the_data_raises_data_error(formula, message):
    with pytest.raises(DataError, match=re.escape(message)):
        read_formula(formula, DATA)


@pytest.mark.parametrize(
    "terms",
    ["(.)^20", "*".join(f"v{j}" for j in range(30)), "v0+" * 7000, "(" * 500, "I(" + "v0+" * 500 + "1)",
     "-" * 500, "factor(v0):factor(v1)", "poly(v0, 1e9)", "I(v0 %in% 1:1e12)"],
    ids=lambda terms: terms[:20],
)  # fmt: skip
def test_an_oversized_formula_is_rejected_within_a_second(terms):
    data = {f"v{j}": np.arange(200.0) for j in range(31)}
    read_formula("v30 ~ v0", data)
    start = time.process_time()
    with pytest.raises((FormulaError, DataError), match=r"limit|from 1 to"):
        read_formula(f"v30 ~ {terms}", data)
    assert time.process_time() - start < 1


def test_a_matrix_above_the_size_limit_is_rejected():
    rows = np.arange(200_000)
    design = read_formula("y ~ factor(g)", {"y": rows, "g": rows % 9000}).design
    with pytest.raises(DataError, match="200,000 rows by 9,000 columns"):
        design.to_dense()


def test_a_long_sum_is_within_the_limits():
    values = np.arange(3300.0).reshape(1100, 3)
    data = {f"v{j}": column for j, column in enumerate(values)}
    assert_array_equal(build_matrix(f"y ~ 0 + {' + '.join(data)}", {"y": [1, 2, 3], **data}), values.T)


def test_the_encoding_does_not_depend_on_the_row_count():
    formula = "y ~ a * b * x + grade"
    assert_array_equal(build_matrix(formula, pd.concat([DATA] * 1000)), np.tile(build_matrix(formula), (1000, 1)))


def test_describe_rows_names_complete_levels_and_combinations():
    design = read_formula("y ~ a * b + x", DATA).design
    rows = (DATA.a == "hi") | ((DATA.a == "lo") & (DATA.b == "u"))
    assert design.describe_rows(rows.to_numpy()) == ["a = 'hi'", "a = 'lo' and b = 'u'"]
    assert design.describe_rows(np.zeros(len(DATA), bool)) == []


ATOMS = ["x", "z", "k", "a", "flag", "grade", "gappy", "`my var`", ".", "0", "1", "2", "-1.5", "1e999", "NA"]
ATOMS += ["TRUE", "T", "'mid'", "c()", "c(0, 1)", "c('lo', 'hi')", "poly(x, 2)", "scale(x)", "factor(k)"]
OPERATORS = ["+", "-", "*", "/", ":", "^", "%in%", "%%", "%/%", "==", "<", "&", "|"]
KEYWORDS = [""] * 12 + ["df=", "knots=", "levels=", "labels=", "raw=", "Boundary.knots=", "call=", "x="]


def extend_expressions(inner):
    arguments = st.lists(st.builds(str.__add__, st.sampled_from(KEYWORDS), inner), max_size=3).map(", ".join)
    functions = st.sampled_from([name for name in FUNCTIONS if name[0].isalpha()])
    return st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from(OPERATORS), inner),
        st.builds("{}({})".format, st.sampled_from(["", "I", "-", "!"]), inner),
        st.builds("{}({})".format, functions, arguments),
    )


EXPRESSIONS = st.recursive(st.sampled_from(ATOMS), extend_expressions, max_leaves=6)
RANDOM_TOKENS = st.lists(st.sampled_from([*ATOMS, *OPERATORS, *"()[],=~`'\\ \n{é"])).map("".join)


@pytest.mark.filterwarnings("ignore::jaxglm.errors.DataWarning")
@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.just("y") | EXPRESSIONS, EXPRESSIONS | RANDOM_TOKENS | st.text())
def test_any_text_gives_finite_numbers_or_a_formula_or_data_error(response, terms):
    try:
        observations = read_formula(f"{response} ~ {terms}", DATA)
    except FormulaError, DataError:
        return
    assert np.isfinite(observations.design.to_dense()).all()
    assert np.isfinite(observations.response.values).all()
    assert_allclose(
        observations.encode(DATA.iloc[observations.row_indices]).matrix, observations.design.to_dense(), atol=1e-9
    )
