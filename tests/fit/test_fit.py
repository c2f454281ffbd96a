"""End-to-end fits: degenerate models, irregular input frames, and side effects."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from support import assert_close, simulate_frame

import jaxglm as jg

FORMULA = "y ~ x + g"


@pytest.fixture
def data():
    return simulate_frame("poisson")


def fit_poisson(data, formula=FORMULA, **options):
    return jg.glm(formula, data, family="poisson", **options)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "gaussian", "quasipoisson"])
def test_saturated_model_reproduces_the_response(family):
    fit = jg.glm("y ~ g", {"y": [2, 5, 9], "g": list("abc")}, family=family)
    assert_close([*fit.fitted, fit.deviance, fit.df_residual], [2, 5, 9, 0, 0])
    assert fit.se.isna().all() == fit.family.estimates_dispersion
    assert "gb" in fit.summary()


def test_model_without_coefficients_predicts_its_offset(data):
    fit = fit_poisson(data, "y ~ 0 + offset(log(t))")
    assert_close(fit.fitted, data["t"])
    assert_close(fit.deviance, fit.null_deviance)
    assert_close(fit.loocv().predictions, data["t"])
    assert (len(fit.coef), fit.df_residual) == (0, len(data))
    assert "deviance" in fit.summary()


def test_negative_binomial_equals_poisson_without_overdispersion(data):
    data["y"] = np.rint(np.exp(1 + data["x"] / 2))
    fit, expected = jg.glm(FORMULA, data, family="negative_binomial"), fit_poisson(data)
    assert (fit.theta, fit.status) == (np.inf, "ok")
    assert_close([*fit.coef, *fit.se, fit.loglik], [*expected.coef, *expected.se, expected.loglik])


def test_uncentred_nearly_collinear_and_aliased_columns_give_the_same_fit(data):
    expected = fit_poisson(data, "y ~ x + z")
    data = data.assign(u=data["x"] + 1e5, v=data["x"] + 1e-4 * data["z"], w=data["x"] * 2)
    fit = fit_poisson(data, "y ~ u + v + w")
    assert_close(fit.fitted, expected.fitted, rtol=1e-6)
    assert_close([fit.coef["v"], fit.se["v"]], [expected.coef["z"] * 1e4, expected.se["z"] * 1e4], rtol=1e-5)
    assert fit.coef.isna().tolist() == [False, False, False, True]


@pytest.mark.parametrize("index", [np.arange(80)[::-1], np.arange(80) // 2, [f"row {i}" for i in range(80)]])
def test_row_results_keep_the_index_labels_of_complete_rows(data, index):
    data.loc[[3, 7], "x"] = np.nan
    fit, expected_index = fit_poisson(data.set_axis(index)), data.set_axis(index).dropna().index
    assert_close(fit.coef, fit_poisson(data.dropna()).coef)
    for row_values in (fit.fitted, fit.residuals(), fit.hat, fit.predict(), fit.loocv().predictions):
        assert row_values.index.equals(expected_index)
    assert "2 dropped" in fit.summary()


@pytest.mark.parametrize("option", ["weights", "offset", "exposure"])
def test_series_option_is_aligned_by_index_label(data, option):
    assert_close(fit_poisson(data, **{option: data["t"][::-1]}).coef, fit_poisson(data, **{option: "t"}).coef)


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_rows_with_missing_values_in_nullable_columns_are_dropped(data, backend):
    data = data.assign(x=data["x"].mask(data.index == 2), g=data["g"].mask(data.index == 5), b=data["z"] > 0.5)
    assert_close(
        fit_poisson(data.convert_dtypes(dtype_backend=backend), "y ~ .").coef, fit_poisson(data.dropna(), "y ~ .").coef
    )


def test_compact_dtypes_match_float64_and_unused_levels_are_dropped(data):
    compact_data = data.assign(
        x=data["x"].astype("float32"),
        k=(data["z"] * 100).astype("int8"),
        y=data["y"] > 2,
        g=pd.Categorical(data["g"], ["none", "c", "a", "b"]),
    )
    float64_data = compact_data.astype({"x": float, "k": float, "y": float})
    fits = [jg.glm("y ~ x + I(k^2) + g", frame, family="binomial") for frame in (compact_data, float64_data)]
    assert_close(fits[0].coef, fits[1].coef, rtol=1e-12)
    assert list(fits[0].coef.index[-2:]) == ["ga", "gb"]


@pytest.mark.parametrize(
    ("column", "value", "formula", "options", "pattern"),
    [
        ("x", "n/a", FORMULA, {}, "x.*n/a"),
        ("x", np.inf, FORMULA, {}, r"\bx\b"),
        ("z", 0, "y ~ log(z)", {}, r"log\(z\)"),
        ("t", -1, FORMULA, {"weights": "t"}, "'t'"),
        ("y", -1, FORMULA, {}, "'y'.*negative"),
    ],
)
def test_invalid_value_raises_an_error_that_names_the_column(data, column, value, formula, options, pattern):
    data[column] = [value, *data[column][1:]]
    with pytest.raises(jg.DataError, match=pattern):
        fit_poisson(data, formula, **options)


def test_predictions_reuse_the_training_bases_and_propagate_missing_values(data):
    fit = fit_poisson(data, "y ~ poly(x, 2) + ns(z, 3) + scale(t) + g + offset(log(t))")
    assert_close(fit.predict(data[4:5]), fit.fitted[4:5])
    assert_close(
        fit.predict(data[:3].assign(x=data["x"].mask(data.index == 1))), [fit.fitted[0], np.nan, fit.fitted[2]]
    )
    with pytest.raises(jg.DataError, match=r"\bg\b.*unseen|unseen.*\bg\b"):
        fit.predict(data.assign(g="unseen"))


def test_predict_requires_an_offset_that_the_fit_received_as_an_array(data):
    offset = data["z"].to_numpy()
    fit = fit_poisson(data, offset=offset)
    assert_close(fit.predict(data, offset=offset), fit.fitted)
    with pytest.raises(ValueError, match="offset"):
        fit.predict(data)


def test_null_deviance_uses_the_same_offset_weights_and_rows(data):
    data.loc[0, "x"] = np.nan
    options = {"exposure": "t", "weights": "z"}
    assert_close(fit_poisson(data, **options).null_deviance, fit_poisson(data[1:], "y ~ 1", **options).deviance)


def test_results_are_unchanged_by_a_pickle_round_trip(data):
    fit = fit_poisson(data, "y ~ poly(x, 2) + g", exposure="t")
    for result in (fit, fit.loocv(), fit.bootstrap(50, seed=0), fit.mean_variance(), fit.summary()):
        assert str(pickle.loads(pickle.dumps(result))) == str(result)
    assert_close(pickle.loads(pickle.dumps(fit)).predict(data), fit.fitted)


def test_fitting_modifies_neither_the_jax_config_nor_the_data(data):
    original_data = data.copy()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        settings = dict(jax.config.values)
        fit = fit_poisson(data, weights="t")
        assert fit.loocv().coef.to_numpy().dtype == fit.coef.dtype == np.float64
        assert dict(jax.config.values) == settings
    assert jax.numpy.ones(1).dtype == np.float32
    pd.testing.assert_frame_equal(data, original_data)


@pytest.mark.parametrize(
    ("options", "suggestion"),
    [
        ({"family": "poison"}, "'poisson'"),
        ({"family": "poisson", "link": "logg"}, "'log'"),
        ({"family": "poisson", "weight": "t"}, "'weights'"),
    ],
)
def test_unknown_option_suggests_the_closest_match(data, options, suggestion):
    with pytest.raises((TypeError, ValueError), match=f"Did you mean {suggestion}"):
        jg.glm(FORMULA, data, **options)


@pytest.mark.parametrize("function", [jg.compare, jg.table])
def test_list_of_fits_raises_an_error_that_suggests_unpacking(data, function):
    with pytest.raises(TypeError, match=r"got list; unpack a list with \*fits"):
        function([fit_poisson(data)])


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_second_formula_of_similar_size_compiles_nothing(family, caplog):
    jg.glm("y ~ x", simulate_frame(family, 80), family=family).summary()
    with jax.log_compiles():
        jg.glm("y ~ g * z + x", simulate_frame(family, 120), family=family).summary()
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0.0)
        assert "Compiling" in caplog.text
