"""The types and shapes of input that `glm_many` accepts and rejects."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from many_support import NB, ROW_COUNT, SAMPLES, TERMS, assert_member_matches, fit_single, simulate_responses
from scipy import sparse
from support import assert_close, ignore_glm_warnings

import jaxglm as jg


def create_memory_map(Y, directory):
    np.save(directory / "Y.npy", Y.to_numpy(np.int32))
    return np.load(directory / "Y.npy", mmap_mode="r")


MATRIX_CONVERTERS = {
    "shuffled rows": lambda Y, _: Y.sample(frac=1, random_state=0),
    "unlabelled rows": lambda Y, _: Y.reset_index(drop=True),
    "nullable": lambda Y, _: Y.astype("Int64"),
    "polars": lambda Y, _: pl.DataFrame(Y.to_dict("list")),
    "dict": lambda Y, _: Y.to_dict("list"),
    "uint8": lambda Y, _: Y.to_numpy(np.uint8),
    "JAX": lambda Y, _: jnp.asarray(Y.to_numpy(np.int32)),
    "CSR": lambda Y, _: sparse.csr_matrix(Y.to_numpy(np.int16)),
    "COO": lambda Y, _: sparse.coo_array(Y.to_numpy()),
    "memory-mapped": create_memory_map,
}


@pytest.mark.parametrize("form", MATRIX_CONVERTERS)
def test_each_type_of_Y_stays_aligned_when_a_sample_is_dropped(form, tmp_path):
    Y, samples = simulate_responses(), SAMPLES.assign(x=SAMPLES["x"].mask(SAMPLES.index == "s3"))
    fits = jg.glm_many(TERMS, samples, MATRIX_CONVERTERS[form](Y, tmp_path), family="poisson")
    assert_member_matches(fits, list(fits)[1], fit_single(Y["b"], samples=samples, family="poisson"))


def test_each_encoding_of_a_missing_response_drops_its_row():
    Y, samples = simulate_responses(), SAMPLES.assign(x=SAMPLES["x"].mask(SAMPLES.index == "s3"))
    Y.loc["s0", "a"] = np.nan
    fit = fit_single(Y["a"], samples=samples, family="poisson")
    for form in (
        Y.astype("Int64"),
        np.ma.masked_equal(Y.fillna(-1).to_numpy(int), -1),
        pl.DataFrame(Y.to_dict("list")).fill_nan(None),
    ):
        with pytest.warns(jg.BatchWarning, match="1 missing_values"):
            fits = jg.glm_many(TERMS, samples, form, family="poisson")
        assert_member_matches(fits, key := next(iter(fits)), fit)
        assert str(fits[key].summary()).splitlines()[1:] == str(fit.summary()).splitlines()[1:]


def test_Y_is_never_modified_and_a_later_edit_raises(monkeypatch):
    monkeypatch.setattr("jaxglm.tuning.MAX_COPIED_ELEMENTS", 0)
    Y = np.asfortranarray(simulate_responses().to_numpy()) * [1, 0, np.nan]
    original = Y.copy()
    with ignore_glm_warnings():
        fits = jg.glm_many(TERMS, SAMPLES, Y, family="poisson")
    np.testing.assert_array_equal(Y, original)
    Y[0, 0] += 1
    with pytest.raises(jg.DataError, match="Y has changed"):
        fits.test("~ x")


@pytest.mark.parametrize("option", ["offset", "exposure", "weights"])
@pytest.mark.parametrize("is_matrix", [False, True])
def test_options_as_vectors_and_matrices_equal_single_fits(option, is_matrix):
    Y, values = simulate_responses(), np.random.default_rng(0).uniform(0.5, 2, (ROW_COUNT, 3))
    frequencies = 1 + np.arange(ROW_COUNT) % 3
    options = {option: values if is_matrix else values[:, 1]}
    fits = jg.glm_many(TERMS, SAMPLES, Y, family="poisson", frequencies=frequencies, **options)
    fit = fit_single(Y["b"], family="poisson", frequencies=frequencies, **{option: values[:, 1]})
    assert_member_matches(fits, "b", fit)
    assert_close(fits["b"].fitted, fit.fitted)


def test_a_single_response_accepts_a_one_column_offset():
    Y = simulate_responses()[["a"]]
    fits = jg.glm_many(TERMS, SAMPLES, Y, family="poisson", offset=SAMPLES[["t"]].to_numpy())
    assert_member_matches(fits, "a", fit_single(Y["a"], family="poisson", offset="t"))


def test_a_weight_matrix_gives_the_binomial_trials():
    trials = simulate_responses().to_numpy() + 1
    proportions = np.random.default_rng(0).binomial(trials.astype(int), 0.4) / trials
    fits = jg.glm_many(TERMS, SAMPLES, proportions, family="binomial", weights=trials)
    assert_member_matches(fits, 2, fit_single(proportions[:, 2], family="binomial", weights=trials[:, 2]))


def test_a_series_of_thetas_is_matched_by_key():
    Y, thetas = simulate_responses(NB), pd.Series({"c": 9.0, "a": 0.5, "b": np.inf})
    fits = jg.glm_many(TERMS, SAMPLES, Y, family=jg.NegativeBinomial(theta=thetas))
    for key, theta in thetas.items():
        assert_member_matches(fits, key, fit_single(Y[key], family=jg.NegativeBinomial(theta=theta)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"Y": simulate_responses().T}, "transposed"),
        ({"Y": sparse.csr_array(simulate_responses().T)}, "transposed"),
        ({"Y": simulate_responses()[1:]}, "needs 40 rows"),
        ({"Y": simulate_responses().rename({"s1": "other"})}, "lacks s1"),
        ({"Y": simulate_responses().assign(gene="a")}, "gene"),
        ({"offset": np.zeros((ROW_COUNT, 2))}, "same columns as Y"),
        ({"family": jg.NegativeBinomial(theta=[1, 2])}, "each of the 3 models"),
        ({"family": jg.NegativeBinomial1(phi=np.ones(3))}, "phi must be a scalar"),
        ({"cox_reid": True}, "negative_binomial"),
        ({"formula": "t ~ x"}, "response"),
    ],
)
def test_invalid_arguments_raise_with_the_cause(overrides, message):
    with pytest.raises(ValueError, match=message):
        jg.glm_many(
            **{"formula": TERMS, "samples": SAMPLES, "Y": simulate_responses(), "family": "poisson"} | overrides
        )
