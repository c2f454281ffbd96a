"""A result is isolated from edits to the caller's data, and its pickle holds only what the model uses."""

import copy
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from support import assert_close, simulate_frame

import jaxglm as jg
from jaxglm.arrays import copy_aligned
from jaxglm.checksums import compute_checksum
from jaxglm.design import read_arrays, read_formula

FRAME_CONSTRUCTORS = {
    "dict": dict,
    "pandas": lambda columns: pd.DataFrame(columns, copy=False),
    "pandas on arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": pa.table,
}
LARGE_ROW_COUNT = 2**19 + 1


@pytest.mark.parametrize(
    "get_view", [np.asarray, np.transpose, lambda X: X[::2, 1:], lambda X: X[::-1], lambda X: X.T[1:, ::3]]
)
def test_the_checksum_covers_every_block_in_every_layout(get_view):
    view = get_view(np.zeros((3000, 3000), np.float32))
    checksums = {compute_checksum(view), compute_checksum(view)}
    for index in [(0, 0), (700, 13), (-1, -1)]:
        view[index] = -0.0
        checksums.add(compute_checksum(view))
    assert len(checksums) == 4


@pytest.mark.parametrize("convert", [np.asarray, jax.device_put, lambda X: pd.DataFrame(X, copy=False)])
def test_a_small_x_and_y_are_copied(convert):
    X, y = copy_aligned(np.arange(20_000).reshape(-1, 2), np.float32), np.ones(10_000)
    observations = read_arrays(convert(X), y)
    X[:], y[:] = 0, 0
    assert_array_equal(observations.design.to_dense().ravel(), np.arange(20_000))
    assert observations.response.values.all()


def test_an_edit_to_a_large_memory_map_raises(tmp_path):
    X = np.memmap(tmp_path / "X", float, "w+", shape=(LARGE_ROW_COUNT, 2))
    X[5, 0] = np.nan
    observations = read_arrays(X, None)
    assert observations.dropped_counts == {"missing values": 1}
    restored = pickle.loads(pickle.dumps(observations))
    np.memmap(tmp_path / "X", float, "r+")[12345] = 1
    restored.check_unchanged()
    with pytest.raises(jg.DataError, match="X has changed"):
        observations.check_unchanged()


@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("row_count", [4, LARGE_ROW_COUNT])
@pytest.mark.parametrize("attribute", ["data", "indices", "indptr"])
def test_a_sparse_x_is_neither_sorted_nor_shared_unchecked(dtype, row_count, attribute):
    unsorted = np.tile([1, 0], row_count)
    X = sparse.csr_array((unsorted.astype(dtype) + 1, unsorted.copy(), np.arange(row_count + 1) * 2))
    observations = read_arrays(X, None)
    assert_array_equal(X.indices, unsorted)
    getattr(X, attribute)[1] += 1
    if dtype is float and row_count == LARGE_ROW_COUNT:
        with pytest.raises(jg.DataError, match="X has changed"):
            observations.check_unchanged()
    else:
        assert_array_equal(observations.design.to_dense(), np.tile([1, 2], (row_count, 1)))


@pytest.mark.parametrize("kind", FRAME_CONSTRUCTORS)
@pytest.mark.parametrize("row_count", [6, LARGE_ROW_COUNT])
def test_edits_to_the_buffers_of_a_frame_are_isolated_or_raise(kind, row_count):
    expected = np.arange(row_count) % 3
    columns = {"y": expected + 0.0, "x": expected + 0.0, "count": expected.copy(), "site": expected.copy()}
    observations = read_formula("y ~ I(x * count)", FRAME_CONSTRUCTORS[kind](columns))
    for values in columns.values():
        values[1] = 7
    for name in ("x", "count"):
        assert_array_equal(observations.encoding_state.table.read_column(name), expected)
    if row_count == LARGE_ROW_COUNT:
        with pytest.raises(jg.DataError, match="'site' has changed"):
            observations.read_grouping("site", "cluster")
    else:
        assert_array_equal(observations.read_grouping("site", "cluster")[0], expected)


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow"])
def test_a_wide_frame_protects_its_grouping_columns_first(kind):
    columns = {f"x{index}": np.arange(6000.0) for index in range(100)} | {"site": np.arange(6000)}
    observations = read_formula("x0 ~ x1", FRAME_CONSTRUCTORS[kind](columns))
    columns["site"][:] = 0
    assert_array_equal(observations.read_grouping("x99", "cluster")[0], np.arange(6000))
    with pytest.raises(jg.DataError, match="'site' has changed"):
        observations.read_grouping("site", "cluster")


def test_edits_to_lists_and_index_names_are_isolated():
    data = {"y": pd.Series([1, 2, 3]), "x": [1, 2, 4], "site": ["a", "b", "b"]}
    observations = read_formula("y ~ x", data)
    data["x"][0], data["site"][0], data["y"].index.name = 9, "b", "renamed"
    observations.encode(data).labels.name = "other"
    assert (observations.labels.name, data["y"].index.name) == (None, "renamed")
    assert (list(observations.read_grouping("x", "by")[1]), list(observations.read_grouping("site", "by")[0])) == (
        [1, 2, 4],
        [0, 1, 1],
    )


@pytest.mark.parametrize("name", ["Y", "exposure", "weights", "offset"])
@pytest.mark.parametrize("convert", [np.asarray, lambda values: pd.DataFrame(values, copy=False)])
def test_the_matrices_of_glm_many_are_copied_or_verified(name, convert, monkeypatch):
    data = simulate_frame("poisson")
    matrices = {"Y": np.tile(data[["y"]], 3), name: np.tile(data[["y"]], 3) % 2 + 1}
    arguments = {key: convert(values) for key, values in matrices.items()}
    copied = jg.glm_many("~ x", data, family="poisson", **arguments)
    monkeypatch.setattr("jaxglm.tuning.MAX_COPIED_ELEMENTS", 0)
    borrowed = jg.glm_many("~ x", data, family="poisson", **arguments)
    expected = borrowed.test("~ 1")
    matrices[name][3, 1] += 1
    assert_close(copied.test("~ 1")["statistic"], expected["statistic"])
    for read_matrices in (lambda: borrowed.test("~ 1"), lambda: borrowed[1], lambda: borrowed.loglik):
        with pytest.raises(jg.DataError, match=f"{name} has changed"):
            read_matrices()


def test_no_pickle_contains_an_unused_column():
    data = simulate_frame("poisson").assign(account=[f"SECRET{row % 8}" for row in range(80)])
    data.attrs["owner"] = "SECRET"
    fit = jg.glm("y ~ . - account - t", data, family="poisson")
    results = [
        fit,
        fit.bootstrap(20, seed=0),
        fit.kfold(3, seed=0),
        fit.mean_variance(),
        jg.glm_many("~ x", data, data[["y"]], family="poisson"),
        jg.glm_by("y ~ x", data, by="g", family="poisson"),
        jg.glm_scan("y ~ x", data, data[["z"]], family="poisson"),
    ]
    assert [b"SECRET" in pickle.dumps(result) for result in results] == [False] * len(results)

    restored = copy.deepcopy(fit)
    assert_close(restored.vcov(cluster=data["account"]), fit.vcov(cluster="account"))
    assert_close(restored.marginal_effects()["estimate"], fit.marginal_effects()["estimate"])
    assert pickle.loads(pickle.dumps(results[4])).test("~ 1").equals(results[4].test("~ 1"))
    with pytest.raises(jg.DataError, match="Pass the values"):
        restored.vcov(cluster="account")


FULL_FRAME = pd.DataFrame({"y": [1, 2, 3, 4, 987654321], "g": ["a", "b", "a", "b", "SECRET"], "row": range(5)})
CATEGORICAL_FRAME = FULL_FRAME.astype({"g": "category"})
DICTIONARY_TABLE = pa.table(CATEGORICAL_FRAME)


@pytest.mark.parametrize(
    "data",
    [
        FULL_FRAME[:4],
        CATEGORICAL_FRAME[:4],
        FULL_FRAME.set_index("g", drop=False)[:4],
        CATEGORICAL_FRAME.set_index("g", drop=False)[:4],
        CATEGORICAL_FRAME.set_index(["g", "row"], drop=False)[:4],
        DICTIONARY_TABLE.to_pandas(types_mapper=pd.ArrowDtype).set_index("g", drop=False)[:4],
        FULL_FRAME.convert_dtypes(dtype_backend="pyarrow")[:4],
        pl.DataFrame(FULL_FRAME)[:4],
        pl.DataFrame(FULL_FRAME).cast({"g": pl.Enum(["SECRET", "a", "b"])})[:4],
        pa.table(FULL_FRAME)[:4],
        DICTIONARY_TABLE[:4],
        {name: FULL_FRAME[name].to_numpy()[:4] for name in FULL_FRAME},
    ],
)
def test_no_pickle_contains_a_row_outside_the_data(data):
    observations = read_formula("y ~ g + as.numeric(as.factor(g)) + factor(g, levels = c('b', 'a'))", data)
    pickled = pickle.dumps(observations)
    assert b"SECRET" not in pickled
    assert np.int64(987654321).tobytes() not in pickled
    assert_array_equal(pickle.loads(pickled).encode(data).matrix, observations.design.to_dense())


def test_redacted_categories_keep_the_ranks_of_the_others():
    data = {"y": [1, 2, 3], "g": pd.Categorical(["a", "c", "a"], ["a", "SECRET", "b", "c"], ordered=True)}
    pickled = pickle.dumps(read_formula("y ~ 0 + as.numeric(g) + I(g > 'b')", data))
    assert b"SECRET" not in pickled
    assert_array_equal(pickle.loads(pickled).encode({"g": ["c", "a"]}).matrix, [[4, 0, 1], [1, 1, 0]])
