"""Cross-validation against loops of single fits, and scores against SciPy."""

import os
import select
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import FAMILIES, assert_close, ignore_glm_warnings, mark_slow, simulate_frame

import jaxglm as jg

FORMULA = "y ~ x + z + g"
LOG_DENSITIES = {
    "poisson": lambda y, mu, cv: stats.poisson.logpmf(y, mu),
    "negative_binomial": lambda y, mu, cv: stats.nbinom.logpmf(y, cv.theta, cv.theta / (cv.theta + mu)),
    "gaussian": lambda y, mu, cv: stats.norm.logpdf(y, mu, cv.dispersion**0.5),
    "binomial": lambda y, mu, cv: stats.bernoulli.logpmf(y, mu),
    "gamma": lambda y, mu, cv: stats.gamma.logpdf(y, 1 / cv.dispersion, scale=mu * cv.dispersion),
    "inverse_gaussian": lambda y, mu, cv: stats.invgauss.logpdf(y, mu * cv.dispersion, scale=1 / cv.dispersion),
}


def assert_equals_refits(cv, data, folds, labels, formula=FORMULA, **options):
    for label in labels:
        with ignore_glm_warnings():
            refit = jg.glm(formula, data[folds != label], **options)
        assert_close(cv.coef.loc[label, refit.coef.index], refit.coef, atol=1e-8)
        assert_close([1 / cv.theta[label], cv.dispersion[label]], [1 / refit.theta, refit.dispersion], atol=1e-9)
        if cv.status[label] == "ok":
            expected = refit.predict(data[folds == label]).dropna()
            assert_close(cv.predictions[expected.index], expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_folds_with_outlier_missing_value_and_zero_weight_equal_refits(family):
    data = simulate_frame(family).sort_values("y", ignore_index=True).assign(fold=np.arange(80) % 4)
    data.loc[70, "x"], data.loc[5, "z"], data.loc[9, "t"] = 12, np.nan, 0
    formula, options = FORMULA + " + offset(z^2)", {"family": FAMILIES[family], "weights": "t"}
    fit = jg.glm(formula, data, **options)
    assert_equals_refits(fit.loocv(), data, data.index, [0, 6, 9, 70, 79], formula, **options)
    assert_equals_refits(fit.kfold(folds="fold"), data, data["fold"], range(4), formula, **options)


@pytest.mark.parametrize("family", ["poisson", mark_slow("negative_binomial"), "gaussian", mark_slow("binomial")])
def test_leaving_one_out_of_many_rows_equals_refits(family):
    """With this many rows, a fold starts from the full fit's Hessian, downdated by the held-out row."""
    data = simulate_frame(family, 1000)
    data.loc[0, "x"], data.loc[1, "t"], data.loc[[2, 3, 4], "g"], data.loc[5, "g"] = 15, 0, "rare", "single"
    data.loc[[2, 3, 4, 5], "y"] = [0, 1, 1, 0.5 if family == "binomial" else 1]
    with ignore_glm_warnings():
        cv = jg.glm(FORMULA, data, family=family, weights="t").loocv()
    assert_equals_refits(cv, data, data.index, [0, 1, 2, 3, 4, 5, 999], family=family, weights="t")


def test_folds_with_finite_and_infinite_theta_equal_refits():
    data = simulate_frame("poisson", seed=2)
    data["y"] = np.resize([1, 3, 5, 3, 0, 6, 2, 4, 2, 4], 80)
    cv = jg.glm("y ~ 1", data, family="negative_binomial").loocv()
    assert 0 < np.isinf(cv.theta).sum() < 80
    assert_equals_refits(cv, data, data.index, range(10), "y ~ 1", family="negative_binomial")


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_match_scipy(family):
    data = simulate_frame(family)
    cv = jg.glm(FORMULA, data, family=FAMILIES[family]).loocv()
    y, mu = data["y"], cv.predictions
    assert_close([cv.mse, cv.mae], [((y - mu) ** 2).mean(), abs(y - mu).mean()])
    assert_close(cv.log_score, -LOG_DENSITIES[family](y, mu, cv).mean() if family in LOG_DENSITIES else np.nan)
    if family == "poisson":
        assert_close(cv.deviance, 2 * (stats.poisson.logpmf(y, y) - stats.poisson.logpmf(y, mu)).mean())
    if family == "binomial":
        assert_close(cv.auc, stats.mannwhitneyu(mu[y == 1], mu[y == 0]).statistic / (y.sum() * (1 - y).sum()))


def test_log_score_of_grouped_binomial_data_matches_scipy():
    data = simulate_frame("poisson").assign(failures=np.arange(80) % 5 + 1)
    cv = jg.glm("cbind(y, failures) ~ x", data, family="binomial").loocv()
    assert_close(cv.log_score, -stats.binom.logpmf(data["y"], data["y"] + data["failures"], cv.predictions).mean())


def test_absent_and_all_zero_levels_are_counted_and_named():
    data = simulate_frame("poisson")
    data.loc[[10, 20, 21], "g"], data.loc[[10, 20, 21], "y"] = ["once", "twice", "twice"], [3, 4, 0]
    fit = jg.glm(FORMULA, data, family="poisson")
    with pytest.warns(jg.BatchWarning, match=r"2 of 80 folds.*rank_deficient \(10\).*separation \(20\)"):
        cv = fit.loocv()
    assert list(cv.unscored) == [10]
    assert_close([cv.predictions[20], cv.log_score, cv.deviance], [0, np.inf, np.inf])
    assert_close([cv.coef.loc[10, "gonce"], cv.coef.loc[20, "gtwice"]], [np.nan, -np.inf])
    assert_close(cv.mse, ((data["y"] - cv.predictions).drop(10) ** 2).mean())
    assert "not scored: 10)" in str(cv)

    small_fit = jg.glm("y ~ x", data, family="poisson")
    with ignore_glm_warnings():
        table = jg.compare(fit, small_fit, cv="loo", names=["large", "small"])
    assert_close(table.loc["small", "mae"], abs(data["y"] - small_fit.loocv().predictions).drop(10).mean())


def predict_by_refits(fit_model, data, folds):
    """Predict each fold from a single fit to the other folds."""
    with ignore_glm_warnings():
        fold_predictions = [fit_model(data[folds != fold]).predict(data[folds == fold]) for fold in np.unique(folds)]
    return pd.concat(fold_predictions).sort_index()


def test_separated_folds_score_both_correct_and_incorrect_predictions():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(24, 14))).add_prefix("x").assign(y=rng.integers(2, size=24))
    fit_model = partial(jg.glm, "y ~ .", family="binomial")
    expected, y = predict_by_refits(fit_model, data, data.index), data["y"]
    with ignore_glm_warnings():
        cv = fit_model(data).loocv()
    assert set(cv.status) == {"separation"}
    assert cv.unscored.empty
    assert_close(cv.predictions, expected)
    auc = stats.mannwhitneyu(expected[y == 1], expected[y == 0]).statistic / (y.sum() * (1 - y).sum())
    assert_close([cv.mse, cv.auc, cv.log_score, cv.deviance], [(expected != y).mean(), auc, np.inf, np.inf])


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_noise_factor_does_not_rank_first(family):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame({"g": np.repeat(list("abcdefghijkl"), 3), "y": rng.integers(2, size=36)})
        with ignore_glm_warnings():
            fits = [jg.glm(formula, data, family=family) for formula in ("y ~ g", "y ~ 1")]
            table = jg.compare(*fits, cv="loo", names=["noise", "null"])
        assert list(table.index) == ["null", "noise"]
        assert_close(table.loc["noise", ["log_score_diff", "log_score_diff_se"]], [np.inf, np.nan])
        assert_close(table.loc["null", "log_score"], fits[1].loocv().log_score)


def test_infinite_log_scores_are_ranked_by_mse():
    data = simulate_frame("poisson").assign(rare=np.arange(80) < 2)
    data.loc[[0, 1], "y"] = [0, 3]
    with ignore_glm_warnings():
        fits = [jg.glm(formula, data, family="poisson") for formula in ("y ~ rare", "y ~ rare + x")]
        table = jg.compare(*fits, cv="loo", names=["without x", "with x"])
    assert list(table.index) == ["with x", "without x"]
    assert_close(table[["log_score", "log_score_diff"]], [[np.inf, 0], [np.inf, np.nan]])


@pytest.mark.parametrize(("response", "is_finite"), [(0, True), (2, False)])
def test_mean_out_of_range_is_scored_at_the_boundary(response, is_finite):
    data = pd.DataFrame({"x": [-5, 1, 2, 3, 4, 5], "y": [response, 2, 4, 5, 8, 11]})
    with ignore_glm_warnings():
        cv = jg.glm("y ~ x", data, family="poisson", link="identity").loocv()
    assert cv.coef.loc[0] @ [1, -5] < 0
    assert cv.unscored.empty
    assert_close(cv.predictions[0], 0)
    assert_close(cv.log_score, -stats.poisson.logpmf(data["y"], cv.predictions).mean())
    assert np.isfinite(cv.log_score) == is_finite


def test_infinite_mean_has_infinite_losses():
    data = pd.DataFrame({"x": [-1, 0, 0, 0, 1, 1], "y": [1, 2, 3, 4, 0, 0]})
    with ignore_glm_warnings():
        cv = jg.glm("y ~ x", data, family="poisson").loocv()
    assert_close([cv.predictions[0], cv.mse, cv.mae, cv.deviance, cv.log_score], np.inf)


@pytest.mark.parametrize("fit_two_part", [jg.hurdle, jg.zeroinfl])
@pytest.mark.parametrize("response", [0, 3])
def test_two_part_models_score_a_level_whose_training_rows_are_zero(fit_two_part, response):
    data = simulate_frame("poisson").assign(rare=np.arange(80) < 4)
    data["y"] *= np.arange(80) % 3 > 0
    data.loc[:3, "y"] = [response, 0, 0, 0]
    with ignore_glm_warnings():
        cv = fit_two_part("y ~ x | rare", data, family="poisson").kfold(folds=data.index % 4)
    assert cv.unscored.empty
    assert cv.predictions[0] == 0
    assert np.isinf(cv.log_score) == (response > 0)


@pytest.mark.parametrize("family", ["quasipoisson", "quasibinomial"])
def test_compare_ranks_weighted_fits_by_the_weighted_mse(family):
    data = simulate_frame(family).assign(weight=np.resize([0, 1, 5, 40, 2], 80))
    folds, weight = data.index, data["weight"]
    fits = {formula: jg.glm(formula, data, family=family, weights="weight") for formula in ("y ~ 1", "y ~ x")}
    errors = pd.DataFrame(index=folds)
    for formula in fits:
        fit_model = partial(jg.glm, formula, family=family, weights="weight")
        errors[formula] = (data["y"] - predict_by_refits(fit_model, data, folds)) ** 2
    expected = (weight @ errors / weight.sum()).sort_values()
    table = jg.compare(*fits.values(), cv="loo", names=list(fits))
    assert list(table.index) == list(expected.index)
    assert_close(table["weighted_mse"], expected)
    assert_close(table["mse"], errors.mean()[expected.index])
    assert_close(table["weighted_mse_diff"], expected - expected.min())
    difference_fit = jg.glm("d ~ 1", {"d": errors["y ~ 1"] - errors["y ~ x"]}, family="gaussian", weights=weight)
    assert_close(table["weighted_mse_diff_se"], [0, difference_fit.vcov("HC1").iloc[0, 0] ** 0.5])


def test_random_folds_are_balanced_and_seeded():
    fit = jg.glm("y ~ 1", {"y": np.arange(80.0) ** 0.5}, family="gaussian")
    predictions = fit.kfold(7, seed=1).predictions
    assert sorted(predictions.value_counts()) == [11] * 4 + [12] * 3
    assert predictions.equals(fit.kfold(7, seed=1).predictions)
    assert not predictions.equals(fit.kfold(7, seed=2).predictions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 1}, "at least 2"),
        ({"k": 81}, "k=81 exceeds the number of observations, 80"),
        ({"k": 3, "folds": "g"}, "neither"),
        ({"folds": [1] * 80}, "one value"),
        ({"folds": [None, 1] + [2] * 78}, "missing"),
    ],
)
def test_invalid_fold_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        jg.glm(FORMULA, simulate_frame("poisson"), family="poisson").kfold(**options)


def test_compare_ranks_by_log_score_and_reports_paired_differences():
    data = simulate_frame("negative_binomial")
    poisson, nb, quasi = (jg.glm(FORMULA, data, family=f) for f in ("poisson", "negative_binomial", "quasipoisson"))
    table = jg.compare(poisson, nb, cv="loo", names=["poisson", "nb"])
    scores = [LOG_DENSITIES[fit.family.name](data["y"], (cv := fit.loocv()).predictions, cv) for fit in (nb, poisson)]
    assert list(table.index) == ["nb", "poisson"]
    assert "deviance" not in table
    assert_close(table["aic"], [nb.aic, poisson.aic])
    assert_close(table.iloc[1, -2:], [np.mean(differences := scores[0] - scores[1]), stats.sem(differences)])

    equal_means_table = jg.compare(poisson, quasi, cv=5)
    assert_close(equal_means_table["mse_diff"], 0)
    assert "deviance" in equal_means_table
    with pytest.raises(ValueError, match="different rows"):
        jg.compare(poisson, jg.glm(FORMULA, pd.concat([data, data]), family="poisson"))


def build_large_fit_command(statements):
    setup = "import jaxglm as jg, numpy as np; rng = np.random.default_rng(0); X = rng.random((20_000, 20)) / 10"
    fit = "fit = jg.glm_fit(X, rng.poisson(3, len(X)), family='poisson')"
    return [sys.executable, "-c", f"{setup}; {fit}; {statements}"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.slow
def test_leave_one_out_of_20_000_rows_stays_under_a_gigabyte():
    report = "fit.loocv().mse; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    assert int(subprocess.check_output(build_large_fit_command(report), env=environment)) < 1e6


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_long_run_shows_progress_and_stops_on_sigint():
    import termios

    primary_fd, secondary_fd = os.openpty()
    termios.tcsetwinsize(secondary_fd, (24, 100))
    # A background job inherits a handler that ignores SIGINT.
    restore_handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = subprocess.Popen(
        build_large_fit_command(f"{restore_handler}; fit.bootstrap(500_000)"), stderr=secondary_fd
    )
    try:
        output = b""
        while b"resamples/s" not in output:
            assert select.select([primary_fd], [], [], 60)[0], output
            output += os.read(primary_fd, 4096)
        process.send_signal(signal.SIGINT)
        while (
            process.poll() is None and b"KeyboardInterrupt" not in output and select.select([primary_fd], [], [], 20)[0]
        ):
            output += os.read(primary_fd, 4096)
        assert process.wait(20) == -signal.SIGINT
    finally:
        process.kill()
        os.close(primary_fd)
        os.close(secondary_fd)
