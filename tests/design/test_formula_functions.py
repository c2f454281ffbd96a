"""Formula functions on inputs that the R fixtures of test_formula.py do not cover."""

import datetime
import re
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm as jg
from jaxglm.design import read_formula
from jaxglm.design.bases import evaluate_natural_splines
from jaxglm.design.matrix import encode_matrix
from jaxglm.design.syntax import parse_formula
from jaxglm.errors import DataError, FormulaError


def read_term(term, **columns):
    return read_formula(f"~ 0 + {term}", columns, needs_response=False)


def evaluate_term(term, **columns):
    return read_term(term, **columns).design.to_dense()[:, 0]


def test_round_uses_the_algorithm_of_r_4():
    x = [0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 1.15, -2.45]
    assert_array_equal(evaluate_term("round(x, 1)", x=x), [0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 1.1, -2.5])


def test_logarithms_of_exact_powers_are_integers():
    assert_array_equal(evaluate_term("log(x, 10)", x=10.0 ** np.arange(23)), np.arange(23))
    assert_array_equal(evaluate_term("log(x, 2)", x=2.0 ** np.arange(100)), np.arange(100))


def test_labels_follow_the_given_levels_of_text():
    design = read_term("factor(g, c('lo', 'hi'), c('L', 'H'))", g=["hi", "lo"]).design
    assert [name[-1] for name in design.names] == ["L", "H"]
    assert_array_equal(design.to_dense(), [[0, 1], [1, 0]])


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("center(x)", [-2, -1, 0, 3]),
        ("standardize(x)", np.array([-2, -1, 0, 3]) / 3.5**0.5),
        ("standardize(x, ddof=1)", np.array([-2, -1, 0, 3]) / (14 / 3) ** 0.5),
        ("standardize(x, center=False)", np.array([1, 2, 3, 6]) / 3.5**0.5),
        ("standardize(x, rescale=False)", [-2, -1, 0, 3]),
    ],
)
def test_center_and_standardize_match_patsy_in_fit_and_prediction(term, expected):
    observations = read_term(term, x=[1, 2, 3, 6])
    assert_allclose(observations.design.to_dense()[:, 0], expected)
    assert_allclose(observations.encode({"x": [6]}).matrix[0, 0], expected[3])


TIMESTAMPS = pd.Series(pd.to_datetime(["2020-01-01 00:00", "1969-12-31 18:00"]))


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (TIMESTAMPS, [18262, -0.25]),
        (TIMESTAMPS.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"), [18262, -0.25]),
        (pl.Series(TIMESTAMPS.to_numpy()), [18262, -0.25]),
        ([datetime.date(2020, 1, 1), datetime.date(1500, 1, 1)], [18262, -171664]),
        (np.array(["2020-01-01", "1970-01-03"], "datetime64[D]"), [18262, 2]),
        (pd.Series(pd.to_timedelta([48, -6], unit="h")), [2, -0.25]),
        ([datetime.timedelta(days=2), datetime.timedelta(hours=-6)], [2, -0.25]),
        ([datetime.time(6), datetime.time(0)], [0.25, 0]),
    ],
)
def test_as_numeric_gives_days(column, expected):
    assert_array_equal(evaluate_term("as.numeric(t)", t=column), expected)
    assert_array_equal(evaluate_term("as.integer(t)", t=column), np.trunc(expected))


@pytest.mark.parametrize("dates", [["2020-01-02", None], pd.to_datetime(["2020-01-02", None])])
def test_as_numeric_converts_new_dates_and_keeps_missing_values(dates):
    observations = read_term("as.numeric(t)", t=TIMESTAMPS)
    assert_array_equal(observations.encode({"t": dates}).matrix[:, 0], [18263, np.nan])


def test_as_numeric_converts_a_single_missing_date():
    assert np.isnan(read_term("as.numeric(t)", t=TIMESTAMPS).encode({"t": pd.to_datetime([None])}).matrix).all()


@pytest.mark.parametrize("text", ["18262", "01/02/2020"])
def test_as_numeric_rejects_new_text_that_is_not_an_iso_date(text):
    with pytest.raises(DataError, match="ISO 8601"):
        read_term("as.numeric(t)", t=TIMESTAMPS).encode({"t": [text]})


@pytest.mark.parametrize("name", ["driver age", "a`b", "a\\b", "TRUE", "it's"])
def test_q_names_a_column_in_a_form_that_parses_again(name):
    tree = parse_formula(f"log(Q({name!r}))")
    assert tree.find_column_names() == parse_formula(tree.text).find_column_names() == [name]


@pytest.mark.parametrize(
    "template",
    [
        "I(g == {})",
        "I(g %in% c({}, 'Chur'))",
        "I(ordered(g) >= {})",
        "relevel(g, {})",
        "C(g, Treatment({}))",
        "C(g, Sum({}))",
        "factor(g, levels = c({}, 'Bern'))",
    ],
)
@pytest.mark.parametrize("constant", ["' Zu\u0308rich '", r"'Zu\u0308rich'"])
def test_text_constants_are_normalised_like_levels(template, constant):
    towns = ["Bern", "Z\u00fcrich", "Zu\u0308rich "]
    actual = read_term(template.format(constant), g=towns).design.to_dense()
    expected = read_term(template.format("'Zurich'"), g=["Bern", "Zurich", "Zurich"]).design.to_dense()
    assert_array_equal(actual, expected)


@pytest.mark.parametrize("operator", ["==", "%in%"])
def test_a_64_bit_identifier_never_matches_its_neighbour(operator):
    ids = np.array([2**60, 2**60 + 1])
    with pytest.raises(DataError, match=r"factor\(id\) =="):
        read_term(f"I(id {operator} {ids[1]})", id=ids)
    assert_array_equal(evaluate_term(f"as.numeric(factor(id) {operator} '{ids[1]}')", id=ids), [0, 1])


def test_a_contrast_name_is_not_a_column():
    assert parse_formula("C(g, sum) + C(h, contr = Sum)").find_column_names() == ["g", "h"]


def test_interaction_rejects_combinations_with_the_same_label():
    columns = {"a": ["p.q", "p"], "b": ["r", "q.r"]}
    with pytest.raises(DataError, match=r"'p\.q\.r'; set another sep"):
        read_term("interaction(a, b)", **columns)
    assert read_term("interaction(a, b, sep = '_')", **columns).design.shape == (2, 2)


def test_interaction_rejects_a_new_combination():
    with pytest.raises(DataError, match=r"has not seen: 'p\.v'"):
        read_term("interaction(a, b)", a=["p", "q"], b=["u", "v"]).encode({"a": ["p"], "b": ["v"]})


@pytest.mark.parametrize(("level_count", "row_count"), [(4, 48), (150, 3000)])
def test_sum_contrasts_estimate_deviations_from_the_mean_of_the_level_means(level_count, row_count):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(row_count) % level_count, "y": rng.poisson(9, row_count)})
    fit = jg.glm("y ~ C(g, contr.sum)", data, family="poisson")
    log_means = np.log(data.groupby("g").y.mean().to_numpy())
    assert_allclose(fit.coef, [log_means.mean(), *(log_means - log_means.mean())[:-1]], atol=1e-8)
    assert_allclose(fit.predict({"g": [level_count - 1]}), np.exp(log_means[-1]), rtol=1e-8)


def test_sum_contrasts_in_the_coded_design_match_the_dense_matrix():
    rows = np.arange(24)
    design = read_term("factor(a) * C(b, sum) * x", a=rows % 4, b=rows % 3, x=np.sin(rows)).design
    numbers, indices, groups = design.to_categorical()
    rebuilt = np.zeros(design.shape)
    rebuilt[:, indices] = numbers
    for group in groups:
        indicators = group.codes[:, None] == np.arange(len(group.column_indices))
        rebuilt[:, group.column_indices] = indicators if group.values is None else indicators * group.values[:, None]
    assert_array_equal(rebuilt, design.to_dense())


def test_natural_spline_derivatives_reproduce_the_slope_of_a_line():
    x, knots = np.linspace(-2, 3, 30), np.linspace(-1, 2, 5)
    coefficients = np.linalg.lstsq(evaluate_natural_splines(x, knots, True), 3 * x + 1)[0]
    assert_allclose(evaluate_natural_splines(x, knots, True, derivative=True) @ coefficients, 3)


@pytest.mark.parametrize("function", ["ns", "bs"])
def test_a_spline_of_1000_columns_needs_little_more_memory_than_its_values(function):
    x = np.linspace(-1, 1, 8000)
    read_term(f"{function}(x, 4)", x=x)  # imports SciPy's module outside the measurement
    tracemalloc.start()
    observations = read_term(f"{function}(x, 1000, intercept = TRUE)", x=x)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert observations.design.shape == (8000, 1000)
    assert peak_bytes < 1.6 * 8 * 8000 * 1000
    basis = observations.design.to_dense()[::4]
    assert_allclose(basis @ np.linalg.solve(basis.T @ basis, basis.T @ x[::4]), x[::4], atol=1e-8)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("lag(x)", "other rows"),
        ("s(x, bs = 'cr')", "ns(x, df = 4)"),
        ("logit(x)", "log(p / (1 - p))"),
        ("np.std(x)", "standardize(x)"),
        ("cot(x)", "Compute cot(x)"),
        ("mad(x)", "Compute mad(x)"),
        ("is.numeric(x)", "Compute is.numeric(x)"),
        ("reorder(x)", "Compute reorder(x)"),
        ("signif(x)", "Compute signif(x)"),
    ],
)
def test_a_hint_does_not_suggest_a_function_with_another_meaning(term, expected):
    with pytest.raises(FormulaError, match=re.escape(expected)) as caught:
        read_term(term, x=[1, 2])
    assert "Did you mean" not in str(caught.value)


@pytest.mark.parametrize(("typo", "expected"), [("Log", "log"), ("factr", "factor"), ("ofset", "offset")])
def test_a_typo_gets_a_suggestion(typo, expected):
    with pytest.raises(FormulaError, match=f"Did you mean '{expected}'"):
        read_term(f"{typo}(x)", x=[1, 2])


COLLIDING_COLUMNS = {"y": [1, 2, 3], "q": pd.Categorical([1, 2, 3]), "q2": [1, 5, 2], "zero_q2": [3, 1, 2]}


def test_duplicate_coefficient_names_are_rejected_and_wrapping_in_i_resolves_them():
    with pytest.raises(DataError, match=r"named 'q2', from the term 'q' and the term 'q2'.*I\(\)"):
        read_formula("y ~ q + q2", COLLIDING_COLUMNS)
    assert read_formula("y ~ q + I(q2)", COLLIDING_COLUMNS).design.names == ("(Intercept)", "q2", "q3", "I(q2)")
    assert read_formula("y ~ I(q) + q2", COLLIDING_COLUMNS).design.names == ("(Intercept)", "I(q)2", "I(q)3", "q2")


def test_duplicate_names_across_predictors_are_rejected():
    with pytest.raises(DataError, match="'zero_q2' of the mean part and the term 'q' of the zero part"):
        read_formula("y ~ zero_q2 | q", COLLIDING_COLUMNS, parts=["mean", "zero"])


def test_duplicate_matrix_column_names_are_rejected():
    with pytest.raises(DataError, match="indices 0 and 2 are both named 'a'"):
        encode_matrix(np.eye(3), ["a", "b", "a"], None)
