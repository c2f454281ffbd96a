"""Frames of each library, invalid data, per-row options, array inputs and new rows."""

import datetime
import io
import pickle
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxglm.design import read_arrays, read_formula, read_pair
from jaxglm.errors import DataError, DataWarning, FormulaError

INCOMPLETE_COLUMNS = {
    "y": [1, 0, 3, None, 2, 5, 4],
    "x": [0.5, 1.5, None, 2.0, 2.5, 3.0, 1.0],
    "g": ["b", "a", "only here", "a", None, "B2", "a"],
    "flag": [True, False, True, True, False, False, None],
}
YEARS = pd.to_datetime(["2021", "2022", "2020", "2021"])
FRAME_CONSTRUCTORS = {
    "dict": lambda: INCOMPLETE_COLUMNS,
    "pandas": lambda: pd.DataFrame(INCOMPLETE_COLUMNS),
    "objects": lambda: pd.DataFrame(INCOMPLETE_COLUMNS, dtype=object),
    "nullable": lambda: pd.DataFrame(INCOMPLETE_COLUMNS).convert_dtypes(),
    "pandas on arrow": lambda: pa.table(INCOMPLETE_COLUMNS).to_pandas(types_mapper=pd.ArrowDtype),
    "decimals": lambda: {**INCOMPLETE_COLUMNS, "x": [x and Decimal(x) for x in INCOMPLETE_COLUMNS["x"]]},
    "masked": lambda: {**INCOMPLETE_COLUMNS, "x": np.ma.masked_equal([x or -9 for x in INCOMPLETE_COLUMNS["x"]], -9)},
    "polars": lambda: pl.DataFrame(INCOMPLETE_COLUMNS),
    "polars categorical": lambda: pl.DataFrame(INCOMPLETE_COLUMNS, schema_overrides={"g": pl.Categorical}),
    "arrow": lambda: pa.table(INCOMPLETE_COLUMNS),
    "arrow dictionary": lambda: pa.table(
        {**INCOMPLETE_COLUMNS, "g": pa.array(INCOMPLETE_COLUMNS["g"]).dictionary_encode()}
    ),
}


@pytest.fixture
def frame():
    columns = {"y": [0, 2, 1, 4], "x": [1.0, 2.0, 3.0, 5.0], "g": list("abab"), "t": [1.0, 2.0, 4.0, 8.0]}
    return pd.DataFrame(columns, index=list("pqrs"))


def expect_error(*message, error=DataError):
    return pytest.raises(error, match=".*".join(map(re.escape, message)))


@pytest.mark.parametrize("kind", FRAME_CONSTRUCTORS)
def test_every_kind_of_frame_gives_the_same_numbers(kind):
    observations = pickle.loads(pickle.dumps(read_formula("y ~ x + g + flag", FRAME_CONSTRUCTORS[kind]())))
    expected = [[1, 0.5, 0, 1, 1], [1, 1.5, 1, 0, 0], [1, 3, 0, 0, 0]]
    assert observations.design.names == ("(Intercept)", "x", "ga", "gb", "flagTRUE")
    assert_array_equal(observations.design.to_dense(), expected)
    assert_array_equal(observations.response.values, [1, 0, 5])
    assert list(observations.labels) == list(observations.row_indices) == [0, 1, 5]
    assert (observations.input_row_count, observations.dropped_counts) == (7, {"missing values": 4})
    assert_array_equal(np.isnan(observations.encode(FRAME_CONSTRUCTORS[kind]()).matrix[:, 0]), [0, 0, 1, 0, 1, 0, 1])
    codes, labels = observations.read_grouping("g", "by")
    assert (list(codes), list(labels)) == ([2, 1, 0], ["B2", "a", "b"])


def test_long_polars_text_is_read_as_pandas_text_is():
    columns = {name: values * 700 for name, values in INCOMPLETE_COLUMNS.items()} | {"numbers": list("1234567") * 700}
    actual, expected = (read_formula("y ~ x + g", kind(columns)) for kind in (pl.DataFrame, pd.DataFrame))
    assert actual.design.names == expected.design.names
    assert_array_equal(actual.design.to_dense(), expected.design.to_dense())
    for actual_part, expected_part in zip(
        actual.read_grouping("g", "by"), expected.read_grouping("g", "by"), strict=True
    ):
        assert_array_equal(actual_part, expected_part)
    with expect_error("'numbers' is text that looks like numbers"):
        read_formula("y ~ numbers", pl.DataFrame(columns))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "float32", "Int8"])
def test_narrow_dtypes_do_not_overflow(dtype):
    data = pd.DataFrame({"y": [1, 2], "a": [100, 3], "b": [120, 7]}, dtype=dtype)
    actual = read_formula("y ~ 0 + I(a^3) + I(a - b) + a:b", data).design.to_dense()
    assert_array_equal(actual, [[1e6, -20, 12000], [27, -4, 21]])


def test_rows_are_dropped_by_position_and_keep_their_labels(frame):
    data = frame.assign(x=[1, np.nan, 3, 5]).set_axis([7, 7, 2, 2])
    observations = read_formula("y ~ x", data, weights=data.t)
    assert (list(observations.labels), list(observations.weights)) == ([7, 2, 2], [1, 4, 8])


@pytest.mark.parametrize(
    ("column", "suffixes"),
    [
        (pd.Categorical(list("mzam"), list("qzma")), ("m", "a")),
        (pl.Series(list("mzam"), dtype=pl.Enum(list("qzma"))), ("m", "a")),
        (pd.Categorical(list("mzam"), list("qzma"), ordered=True), (".L", ".Q")),
        (pa.array(pd.Categorical(list("mzam"), list("qzma"), ordered=True)), (".L", ".Q")),
        (pd.Categorical([10, 9, 10, 100]), ("10", "100")),
    ],
)
def test_declared_levels_keep_their_order_without_the_unused(column, suffixes):
    names = read_formula("y ~ g", {"y": [1, 2, 3, 4], "g": column}).design.names
    assert names[1:] == tuple("g" + suffix for suffix in suffixes)


def test_text_and_logical_responses_become_codes(frame):
    text, logical = (read_formula(f"{name} ~ x", frame).response for name in ("g", "y > 1"))
    assert (text.name, list(text.values), text.levels) == ("g", [0, 1, 0, 1], ("a", "b"))
    assert (logical.name, list(logical.values), logical.levels) == ("y > 1", [0, 1, 0, 1], None)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1.5", "2", "n/a", "4"], "'n/a'"),
        ([1.5, 2, "?", 4], "'?'"),
        (["0", "0", "-", "0"], "'-'"),
        (["1,5", "2,25", "3", "4,0"], "'1,5'"),
        (["1 200", "980", "1 300", "70"], "'1 200'"),
        (["$5", "$6", "$7", "$8"], "'$5'"),
        (["1", "2", "1", "2"], "looks like numbers"),
        (["2024-01-05", "2024-02-05"] * 2, "dates"),
        (pd.date_range("2024-01-01", periods=4), "dates"),
        (pd.date_range("2024-01-01", periods=4, tz="UTC"), "dates"),
        (pd.to_timedelta([1, 2, 3, 4], unit="D"), "dates or times"),
        ([datetime.date(2024, 1, day) for day in (1, 2, 3, 4)], "dates"),
    ],
)
def test_numbers_as_text_and_dates_are_rejected_unless_wrapped_in_factor(frame, values, message):
    data = frame.assign(x=values)
    for formula in ("y ~ x", "x ~ t"):
        with expect_error("'x'", message, "factor(x)"):
            read_formula(formula, data)
    assert read_formula("y ~ factor(x)", data).design.shape == (4, len(set(values)))


def test_ranges_as_text_are_ordinary_levels(frame):
    assert read_formula("y ~ x", frame.assign(x=["18-24", "25-34", "65+", "<18"])).design.shape == (4, 4)


@pytest.mark.parametrize(("level", "message"), [("A", "'A' and 'a'"), ("", "blank")])
def test_case_variants_and_blank_levels_get_a_warning(frame, level, message):
    with pytest.warns(DataWarning, match=message):
        read_formula("y ~ g", frame.assign(g=["a", "b", "a", level]))


def test_an_identifier_is_not_a_factor():
    with expect_error("'id'", "identifier"):
        read_formula("y ~ id", {"y": np.ones(500), "id": [f"p{row}" for row in range(500)]})


def test_an_invalid_frame_raises_an_error_that_names_the_problem(frame):
    with expect_error("separator ';'", error=FormulaError):
        read_formula("y ~ x", pd.read_csv(io.StringIO("y;x\n1;2")))
    for data, message in [
        (frame.set_axis(list("yxxt"), axis=1), "2 columns named 'x'"),
        (frame.iloc[:0], "no rows"),
        (frame.assign(x=np.nan), "The missing values are in 'x'"),
        (frame.assign(x=[1, np.inf, 2, 3]), "'x' is infinite in row q"),
        (frame.assign(x=[[1], [2], [3], [4]]), "one number"),
        (frame.assign(x=1j), "complex"),
        ({"y": [1, 2, 3], "x": [1, 2]}, "'x' has 2 values"),
        (frame.to_numpy(), "not ndarray"),
        (pl.LazyFrame(INCOMPLETE_COLUMNS), "collect()"),
    ]:
        with expect_error(message):
            read_formula("y ~ x", data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -1, 1, 1]}, "'weights' is negative in row q"),
        ({"weights": "g"}, "'g' must hold numbers"),
        ({"weights": "tt"}, "Did you mean 't'"),
        ({"weights": [1, 2]}, "2 values"),
        ({"weights": pd.Series([1, 2, 3, 4])}, "labels do not match"),
        ({"frequencies": [1, 1.5, 1, 1]}, "not an integer"),
        ({"frequencies": [0, 0, 0, 0]}, "4 for zero frequency"),
        ({"exposure": [1, 1, -2, 1]}, "negative"),
        ({"exposure": [1, 0, 1, 1]}, "zero exposure"),
        ({"offset": [0, np.inf, 0, 0]}, "infinite"),
    ],
)
def test_an_invalid_option_raises_data_error(frame, options, message):
    with expect_error(message):
        read_formula("y ~ x", frame, **options)


def test_offsets_add_up_and_series_align_by_label(frame):
    observations = read_formula("y ~ g + offset(x)", frame, offset=frame.y[::-1], exposure="t")
    assert_allclose(observations.offset, frame.x + frame.y + np.log(frame.t))
    assert observations.has_exposure


@pytest.mark.parametrize(("terms", "exposure"), [("x", "t"), ("x + offset(log(t))", None)])
def test_zero_exposure_drops_a_zero_response_and_rejects_any_other(frame, terms, exposure):
    observations = read_formula(f"y ~ {terms}", frame.assign(t=[0, 1, 1, 1]), exposure=exposure)
    assert (observations.dropped_counts, list(observations.labels)) == ({"zero exposure": 1}, list("qrs"))
    assert_array_equal(observations.encode({"x": [1, 1], "t": [0, None]}).offset, [-np.inf, np.nan])
    with expect_error("t", "zero exposure", "row q"):
        read_formula(f"y ~ {terms}", frame.assign(t=[0, 0, 1, 1]), exposure=exposure)


def test_a_zero_frequency_row_is_kept_unless_its_level_is_dropped(frame):
    observations = read_formula("y ~ g", frame.assign(g=list("abac")), frequencies=[2, 1, 0, 0])
    assert (observations.design.names, list(observations.frequencies)) == (("(Intercept)", "gb"), [2, 1, 0])
    assert observations.dropped_counts == {"zero frequency": 1}


@pytest.mark.parametrize("as_dict", [False, True])
def test_later_changes_to_the_data_do_not_affect_the_observations(frame, as_dict):
    data = {name: frame[name].to_numpy(copy=True) for name in frame} if as_dict else frame
    observations = read_formula("y ~ 0 + x", data, weights="t")
    for name in "yxt":
        if as_dict:
            data[name][:] = 0
        else:
            data.loc[:, name] = 0
    assert_array_equal(observations.design.to_dense().ravel(), [1, 2, 3, 5])
    assert_array_equal(observations.response.values, [0, 2, 1, 4])
    assert list(observations.weights) == list(observations.read_grouping("t", "cluster")[1]) == [1, 2, 4, 8]


@pytest.mark.parametrize(
    ("values", "codes", "labels"),
    [
        ([10, 5, None, 9], [1, -1, 0], [9, 10]),
        (pd.Series([1, 2, 3, 4], index=list("srqp")), [2, 1, 0], [1, 2, 4]),
        (pd.Categorical(list("axza"), list("zxa")), [1, 0, 1], ["z", "a"]),
        (YEARS, [1, 0, 1], list(YEARS[[2, 0]])),
    ],
)
def test_grouping_columns_cover_the_rows_kept(frame, values, codes, labels):
    actual = read_formula("y ~ x", frame.assign(x=[1, np.nan, 2, 3])).read_grouping(values, "folds")
    assert (list(actual[0]), list(actual[1])) == (codes, labels)


def test_new_rows_use_the_fitted_encoding_and_keep_missing_values(frame):
    observations = read_formula("y ~ x + g", frame, exposure="t")
    new = observations.encode(pd.DataFrame({"x": [7, None, 1], "g": ["b", "a", None], "t": 2}, index=[5, 5, 1]))
    assert_array_equal(new.matrix, [[1, 7, 1], [np.nan] * 3, [np.nan] * 3])
    assert_allclose(new.offset, np.log([2, 2, 2]))
    assert list(new.labels) == [5, 5, 1]
    assert_array_equal(observations.encode({"x": [1, 2], "g": "a"}, exposure=1).offset, [0, 0])
    assert observations.encode(frame.iloc[:0]).matrix.shape == (0, 3)
    for change, message in [
        ({"g": "c"}, ("'g'", "'c'")),
        ({"x": "a"}, ("'x'",)),
        ({"x": np.inf}, ("infinite",)),
    ]:
        with expect_error(*message):
            observations.encode(frame.assign(**change))


def test_new_rows_accept_only_the_offset_options_of_the_fit(frame):
    from_values = read_formula("y ~ x", frame, offset=np.ones(4))
    assert_array_equal(from_values.encode(frame, offset="t").offset, frame.t)
    assert_array_equal(read_formula("y ~ offset(t)", frame).encode(frame, offset="x").offset, frame.x)
    with expect_error("need offset="):
        from_values.encode(frame)
    with expect_error("not given exposure="):
        from_values.encode(frame, offset="t", exposure="t")


X = np.array([[2.0, 1.0], [2.0, 0.0], [2.0, 5.0]])


@pytest.mark.parametrize("convert", [np.array, np.ndarray.tolist, np.float32, np.int8, sparse.csr_array])
def test_every_matrix_type_gives_the_same_design(convert):
    observations = read_arrays(convert(X), [1, 0, 2])
    assert_array_equal(observations.design.to_dense(), X, strict=True)
    assert (observations.design.names, observations.design.has_intercept) == (("x1", "x2"), True)
    assert_array_equal(observations.encode(convert(X[:1])).matrix, X[:1])


def test_only_a_small_matrix_is_copied():
    large = np.tile(X, (100_000, 1))
    assert np.shares_memory(read_arrays(large, None).design.to_dense(), large)
    assert not np.shares_memory(read_arrays(X, None).design.to_dense(), X)
    assert not read_arrays(X * [0, 1], None).design.has_intercept


def test_arrays_follow_the_rules_for_missing_values_and_labels(frame):
    observations = read_arrays(frame[["x", "t"]].assign(t=[1, None, 4, 8]), frame[["y"]][::-1])
    assert (observations.design.names, list(observations.labels)) == (("x", "t"), list("prs"))
    assert list(observations.response.values) == [0, 1, 4]
    assert_array_equal(observations.encode(frame[["t", "g", "x"]]).matrix, frame[["x", "t"]])
    pairs = read_arrays(X, [[1, 2], [None, 1], [3, 0]])
    assert_array_equal(pairs.response.values, [[1, 2], [3, 0]])


@pytest.mark.parametrize(
    ("matrix", "y", "message"),
    [
        (X[:, 0], [1, 2, 3], "reshape"),
        (X, [1, 2], "2 values"),
        (X, 1, "a value for each row"),
        (X, [1, np.inf, 2], "'y' is infinite in row 1"),
        (np.where(X == 5, np.inf, X), [1, 2, 3], "'x2' is infinite in row 2"),
        ([[1, 2], [3]], [1, 2], "differ in length"),
        ([["a"], ["b"]], [1, 2], "must hold numbers"),
    ],
)
def test_invalid_arrays_raise_data_error(matrix, y, message):
    with expect_error(message):
        read_arrays(matrix, y)


def test_masked_rows_of_a_two_column_response_are_dropped():
    counts = np.ma.masked_equal([[1, 3], [999, 2], [3, 1]], 999)
    for response in (counts, list(counts)):
        assert_array_equal(read_arrays(X, response).response.values, [[1, 3], [3, 1]])
    assert list(read_arrays(list(np.ma.masked_equal(X, 5)), [1, 2, 3]).row_indices) == [0, 1]


IDENTIFIERS = [2**60 + 1, None, 2**60, 2**60 + 2, 2**60]
IDENTIFIER_COLUMNS = {
    "list": IDENTIFIERS,
    "Int64": pd.array(IDENTIFIERS, "Int64"),
    "UInt64": pd.Series(IDENTIFIERS, dtype="UInt64"),
    "ArrowDtype": pd.Series(IDENTIFIERS, dtype="int64[pyarrow]"),
    "masked": np.ma.masked_equal([value or 0 for value in IDENTIFIERS], 0),
    "big-endian": np.ma.masked_equal(np.array([value or 0 for value in IDENTIFIERS], ">i8"), 0),
    "polars": pl.Series(IDENTIFIERS),
    "Int128": pl.Series(IDENTIFIERS, dtype=pl.Int128),
    "arrow": pa.chunked_array([IDENTIFIERS[:2], IDENTIFIERS[2:]], pa.uint64()),
    "dictionary": pa.array(IDENTIFIERS).dictionary_encode(null_encoding="encode"),
    "decimal": pa.array(IDENTIFIERS, pa.decimal128(38)),
}


@pytest.mark.parametrize("kind", IDENTIFIER_COLUMNS)
def test_64_bit_identifiers_with_a_null_stay_distinct(kind):
    data = {"y": [1, 2, 3, 4, 5], "id": IDENTIFIER_COLUMNS[kind]}
    codes, labels = read_formula("y ~ 1", data).read_grouping("id", "cluster")
    assert (list(codes), list(labels)) == ([1, -1, 0, 2, 0], [2**60, 2**60 + 1, 2**60 + 2])
    observations = read_formula("y ~ factor(id)", data)
    assert observations.design.names[1:] == (f"factor(id){2**60 + 1}", f"factor(id){2**60 + 2}")
    assert_array_equal(observations.encode({"id": np.array([2**60 + 2])}).matrix, [[1, 0, 1]])
    assert_allclose(read_formula("y ~ 0 + as.numeric(id)", {**data, "id": IDENTIFIERS}).design.to_dense(), 2.0**60)


@pytest.mark.parametrize(
    "values",
    [
        pd.Series(pd.to_datetime(["2021-03-02", None, "2021-03-01", "2021-03-02"]).tz_localize("Asia/Tokyo")),
        pd.Series(pd.to_timedelta([2, None, 1, 2], "D").as_unit("ns")),
    ],
)
def test_time_zones_and_durations_are_the_same_in_every_library(values):
    columns = [pl.Series(values), pa.array(values), values.convert_dtypes(dtype_backend="pyarrow")]
    if values.dtype.kind == "m":
        columns += [np.ma.array(values.fillna(values[0]).to_numpy(), mask=values.isna())]
    for column in columns:
        observations = read_formula("y ~ factor(t)", {"y": [1, 2, 3, 4], "t": column})
        assert list(observations.read_grouping("t", "by")[1]) == [values[2], values[0]]
        assert_array_equal(observations.encode({"t": values[[2, 0]]}).matrix, [[1, 0], [1, 1]])


@pytest.mark.parametrize(("ordered", "expected"), [(False, ["a", "b", "c"]), (True, ["b", "a", "c"])])
def test_arrow_dictionaries_may_have_nulls_duplicates_and_chunks(ordered, expected):
    chunks = [([0, 1, 2, 3], ["b", "a", None, "b"]), ([1, None, 0], ["c", "a"])]
    column = pa.chunked_array([pa.DictionaryArray.from_arrays(*chunk, ordered=ordered) for chunk in chunks])
    observations = read_formula("y ~ g", pa.table({"y": range(7), "g": column}))
    codes, labels = observations.read_grouping("g", "by")
    assert (list(observations.row_indices), list(labels), list(labels[codes])) == (
        [0, 1, 3, 4, 6],
        expected,
        list("babac"),
    )


@pytest.mark.parametrize("convert", [list, pd.Categorical, pl.Series, lambda text: pa.array(text).dictionary_encode()])
def test_levels_that_differ_by_normal_form_or_spaces_are_merged(convert):
    towns = convert(["Z\u00fcrich", " Zu\u0308rich", "Bern\u00a0", "Bern", None])
    observations = read_formula("y ~ 0 + town", {"y": [1, 2, 3, 4, 5], "town": towns})
    assert sorted(observations.design.names) == ["townBern", "townZ\u00fcrich"]
    assert_array_equal(
        observations.encode({"town": ["Zu\u0308rich ", " Bern"]}).matrix, observations.design.to_dense()[1:3]
    )
    codes, labels = observations.read_grouping("town", "by", includes_dropped_rows=True)
    assert (len(labels), list(labels[codes[:4]]), codes[4]) == (2, ["Z\u00fcrich"] * 2 + ["Bern"] * 2, -1)


@pytest.mark.parametrize("convert", [np.asarray, pd.Categorical, pl.Series])
def test_a_float32_factor_accepts_its_values_in_either_precision(convert):
    doses = [0.1, 0.2, 0.7, 100000.1]
    observations = read_formula("y ~ 0 + factor(dose)", {"y": [1, 2, 3, 4], "dose": convert(np.float32(doses))})
    assert observations.design.names[:2] == ("factor(dose)0.1", "factor(dose)0.2")
    for new in (doses, np.float32(doses), np.float32(doses).tolist()):
        assert_array_equal(observations.encode({"dose": new}).matrix, np.eye(4))
    with expect_error("has not seen"):
        observations.encode({"dose": [0.1000000001]})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"offset": "log(years)"}, "offset(log(years)) in the formula, or pass exposure='years'"),
        ({"weights": "1/years"}, "does not evaluate expressions"),
        ({"offset": "log_years"}, "has no column 'log_years'"),
    ],
)
def test_an_option_on_another_scale_does_not_suggest_the_column(frame, options, expected):
    with expect_error(expected) as raised:
        read_formula("y ~ x", frame.assign(years=1), **options)
    assert "Did you mean" not in str(raised.value)


def test_new_rows_have_the_trials_that_they_define(frame):
    paired, weighted = read_formula("cbind(y, t - y) ~ x", frame), read_formula("y ~ x", frame, weights="t")
    new = {"x": [1, 2, 3], "y": [1, 1, 1], "t": [7, None, np.inf]}
    for observations in (paired, weighted, read_arrays(frame[["x", "t"]], frame.y, weights="t")):
        assert_array_equal(observations.encode({**new, "t": [7, None, -1]}).trials, [7, np.nan, np.nan])
    for observations in (paired, weighted):
        assert np.isfinite(observations.encode(new).matrix).all()
        assert np.isnan(observations.encode({**new, "t": "?"}).trials).all()
        assert observations.encode({"x": [1]}).trials is None
    assert read_formula("y ~ x", frame, weights=frame.t).encode(new).trials is None


@pytest.mark.parametrize(
    "term",
    [
        "as.numeric(interaction(g, h))",
        "as.integer(interaction(h, g, sep = '', lex.order = TRUE))",
        "as.numeric(interaction(h, interaction(g, x > mean(x))))",
    ],
)
def test_a_pickle_has_no_unobserved_label_within_an_interaction_level(term):
    # "SECRET" is unobserved. So is "a", which is part of an observed label of `g` and is observed in `h`.
    g = pd.Categorical(["a.b", "c", "a.b", "c"], ["a", "a.b", "SECRET", "c"])
    data = {"y": [1, 2, 3, 4], "x": [1, 2, 3, 4], "g": g, "h": ["a", "a", "v", "v"]}
    observations = read_formula(f"y ~ {term}", data)
    pickled = pickle.dumps(observations)
    assert b"SECRET" not in pickled
    restored = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert_array_equal(restored.encode(data).matrix, observations.design.to_dense())


def test_read_pair_aligns_by_label_and_drops_missing_values():
    y = pd.Series([1, None, 3], index=["a", "b", "c"], dtype="Int64")
    values, groups = read_pair(y, pd.Series(["v", "u", "w"], index=["c", "a", "b"]))
    assert_array_equal(values, [1, 3])
    assert groups.tolist() == ["u", "v"]
    for invalid in (["1", "2"], [1, np.inf], pd.date_range("2020", periods=2), X):
        with expect_error("'y'"):
            read_pair(invalid, None)
