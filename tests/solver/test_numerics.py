"""Separation, boundaries, extreme counts and the search for theta, against closed forms and SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from support import assert_close, ignore_glm_warnings, simulate_frame

import jaxglm as jg


def fit_separated(formula, data, pattern, **options):
    with pytest.warns(jg.SeparationWarning, match=pattern):
        fit = jg.glm(formula, data, **options)
    assert fit.status == "separation"
    assert not (fit.p_value[~np.isfinite(fit.coef)] < 0.5).any()
    return fit


@pytest.mark.parametrize("family", ["poisson", "quasipoisson", "negative_binomial", "binomial"])
@pytest.mark.parametrize(
    ("level", "expected_infinite"),
    [("b", {"gb": -np.inf}), ("a", {"(Intercept)": -np.inf, "gb": np.inf, "gc": np.inf})],
)
def test_all_zero_level_is_separated_and_matches_the_fit_of_the_other_rows(family, level, expected_infinite):
    data = simulate_frame(family)
    data.loc[data["g"] == level, "y"] = 0
    fit = fit_separated("y ~ x + g", data, f"g.*{level}", family=family, weights="t")
    reference = jg.glm("y ~ x + g", data[data["g"] != level], family=family, weights="t")
    assert fit.coef[~np.isfinite(fit.coef)].to_dict() == expected_infinite
    assert_close([fit.coef["x"], fit.deviance, fit.theta], [reference.coef["x"], reference.deviance, reference.theta])
    assert_close(fit.se["x"] / fit.dispersion**0.5, reference.se["x"] / reference.dispersion**0.5)
    assert_close(fit.predict(data), reference.fitted.reindex(data.index, fill_value=0))


def test_all_zero_interaction_level_makes_only_its_coefficient_infinite():
    data = simulate_frame("poisson").assign(h=lambda rows: np.where(rows["z"] > 0.5, "v", "u"))
    data.loc[(data["g"] == "c") & (data["h"] == "v"), "y"] = 0
    fit = fit_separated("y ~ g * h", data, "gc:hv", family="poisson")
    assert np.isfinite(fit.coef.drop("gc:hv")).all()
    assert_close(fit.fitted, data.groupby(["g", "h"])["y"].transform("mean"))


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("ties", [0, 3])
def test_separating_predictor_has_an_infinite_coefficient(link, ties):
    x = np.r_[-5:0, 1:6, [0] * ties]
    data = {"x": x + 1000.0, "y": np.r_[[0] * 5, [1] * 5, [1, 0, 0][:ties]]}
    fit = fit_separated("y ~ x", data, "x", family="binomial", link=link)
    assert fit.coef["x"] == np.inf
    assert_close(fit.fitted, np.where(x == 0, 1 / 3, x > 0))


def test_only_rows_of_positive_weight_prevent_separation():
    data = {"x": [1, 2, 3, 4, 5], "y": [0, 0, 1, 1, 0]}
    fit_separated("y ~ x", data, "x", family="binomial", weights=[1, 1, 1, 1, 0])
    assert jg.glm("y ~ x", data, family="binomial", weights=[1, 1, 1, 1, 1e-3]).status == "ok"


def test_log_binomial_reports_separation_and_boundary_together():
    data = {"g": list("aaaabbbccc"), "y": [1, 0, 0, 0, 0, 0, 0, 1, 1, 1]}
    with pytest.warns(jg.BoundaryWarning):
        fit = fit_separated("y ~ g", data, "gb", family="binomial", link="log")
    assert_close(fit.coef, [np.log(1 / 4), -np.inf, np.log(4)])


def test_log_binomial_finds_the_limit_without_interior_rows():
    with ignore_glm_warnings():
        fit = jg.glm("y ~ g", {"g": list("aaabb"), "y": [1, 1, 1, 0, 0]}, family="binomial", link="log")
    assert fit.status == "separation"
    assert_close(fit.coef, [0, -np.inf])


def test_separation_status_matches_a_linear_program():
    rng, statuses = np.random.default_rng(0), []
    for _ in range(150):
        X = np.c_[np.ones(14), rng.integers(-2, 3, (14, 3))]
        y = rng.permutation(14) < 5
        signed_rows = X * np.where(y, 1, -1)[:, None]
        total_margin = -optimize.linprog(-signed_rows.sum(axis=0), -signed_rows, np.zeros(14), bounds=(-1, 1)).fun
        with ignore_glm_warnings():
            statuses.append(jg.glm_fit(X, y, family="binomial").status)
        assert statuses[-1] == ("separation" if total_margin > 1e-7 else "ok")
    assert len(set(statuses)) == 2


@pytest.mark.parametrize(("family", "link"), [("poisson", "identity"), ("poisson", "sqrt"), ("binomial", "log")])
def test_maxima_near_a_boundary_match_a_constrained_optimizer(family, link):
    rng, sign, statuses = np.random.default_rng(1), -1 if family == "binomial" else 1, set()
    mean = {"identity": np.positive, "sqrt": np.square, "log": np.exp}[link]

    def compute_loss(coef, X, y):
        mu = mean(sign * np.maximum(sign * X @ coef, 1e-12))
        return -(stats.bernoulli if family == "binomial" else stats.poisson)._logpmf(y, mu).sum()

    for sample in range(60):
        X = np.c_[np.ones(30), rng.random(30), rng.integers(2, size=30)]
        mu = mean(sign * X @ [0.02, 1.5, 0.3])
        y = rng.binomial(1, mu) if family == "binomial" else rng.poisson(mu)
        with ignore_glm_warnings():
            fit = jg.glm_fit(X, y, family=family, link=link)
        constraint = optimize.LinearConstraint(sign * X, 1e-10)
        best = optimize.minimize(compute_loss, [sign, 0, 0], (X, y), "SLSQP", constraints=constraint, tol=1e-11)
        slack = (sign * X @ fit.coef).min()
        assert slack > -1e-9, sample
        assert fit.status == ("boundary" if slack < 1e-9 else "ok"), sample
        assert compute_loss(fit.coef, X, y) <= best.fun + 1e-6, sample
        assert_close(fit.loglik, -compute_loss(fit.coef, X, y))
        statuses.add(fit.status)
    assert statuses == {"ok", "boundary"}


@pytest.mark.parametrize("link", ["inverse", "identity"])
def test_gamma_converges_without_starting_values(link):
    rng = np.random.default_rng(2)
    for sample in range(60):
        X = np.c_[np.ones(25), rng.exponential(size=(25, 2))]
        y = rng.gamma(0.7, np.exp(X @ [0, 1, -1]))
        fit = jg.glm_fit(X, y, family="gamma", link=link)
        mu = fit.fitted.to_numpy()
        terms = X * ((y - mu) / (mu**2 if link == "identity" else 1))[:, None]
        assert mu.min() > 0, sample
        assert (abs(terms.sum(axis=0)) < 1e-6 * abs(terms).sum(axis=0)).all(), sample


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("groups", ["ab", "ba"])
def test_counts_from_1_to_1e12_match_the_closed_form(family, groups):
    y = np.array([1, 0, 2, 1, 3, 1e12, 1.2e12, 0.7e12, 1.1e12, 0.9e12])
    data = pd.DataFrame({"y": y, "g": np.repeat(list(groups), 5)})
    fit = jg.glm("y ~ g", data, family=family)
    means = data.groupby("g")["y"].mean().to_numpy()
    variances = (1 / means + np.nan_to_num(1 / fit.theta)) / 5
    assert_close(fit.coef, np.log([means[0], means[1] / means[0]]))
    assert_close(fit.se, np.sqrt(np.cumsum(variances)), rtol=1e-6, atol=0)


def compute_profile_maxima(X, Y):
    """Return the maximum log-likelihood of each sample over a fine grid of theta, by damped Newton steps in NumPy."""
    best, log_factorials = np.full(len(Y), -np.inf), special.gammaln(Y + 1).sum(axis=1)
    coef = np.matmul(np.linalg.pinv(X), np.log(Y + 0.5)[..., None])
    values, codes = np.unique(Y, return_inverse=True)
    for index, theta in enumerate(np.geomspace(1e5, 1e-2, 80)):
        for _ in range(2 if index else 25):
            mu = np.exp(X @ coef)[..., 0]
            gram = (X.mT * (theta * mu * (theta + Y) / (theta + mu) ** 2)[:, None]) @ X
            step = np.linalg.solve(gram + 1e-9 * np.eye(X.shape[2]), X.mT @ ((Y - mu) / (1 + mu / theta))[..., None])
            coef += step / np.maximum(abs(X @ step).max(axis=1, keepdims=True), 1)
        eta = (X @ coef)[..., 0]
        log_rising_factorial = special.gammaln(values + theta) - special.gammaln(theta) - values * np.log(theta)
        loglik = log_rising_factorial[codes] + Y * eta - (Y + theta) * np.log1p(np.exp(eta) / theta)
        best = np.maximum(best, loglik.sum(axis=1) - log_factorials)
    return best


@pytest.mark.parametrize(("intercept", "slopes"), [(1.5, [0.3]), (-1.0, [1, 1, 1])])
@pytest.mark.slow
def test_theta_is_the_global_maximum_in_a_thousand_samples(intercept, slopes):
    rng = np.random.default_rng(3)
    X = np.concatenate([np.ones((1000, 50, 1)), rng.normal(size=(1000, 50, len(slopes)))], axis=2)
    theta = np.resize([0.1, 0.3, 1, 3, 10, 30, 100, 1e12], 1000)[:, None]
    Y = rng.poisson(rng.gamma(theta, np.exp(X @ [intercept, *slopes]) / theta))
    X, Y = X[Y.any(axis=1)], Y[Y.any(axis=1)]
    with ignore_glm_warnings():
        fits = [jg.glm_fit(x, y, family="negative_binomial") for x, y in zip(X, Y, strict=True)]
    assert {fit.status for fit in fits} <= {"ok", "separation"}
    loglik_deficit = compute_profile_maxima(X, Y) - [fit.loglik for fit in fits]
    assert np.flatnonzero(loglik_deficit > 1e-6).tolist() == []
    assert np.median(loglik_deficit) > -0.01, "the reference grid is too coarse to detect a local maximum"


@pytest.mark.parametrize("large_mean", [30, 300, 10_000])
def test_theta_search_selects_the_higher_of_two_distant_maxima(large_mean):
    """Large counts near the Poisson limit favour a large theta, and small overdispersed counts a small theta."""
    rng = np.random.default_rng(4)
    for large_count_rows in range(4, 60, 2):
        y = np.r_[
            rng.negative_binomial(200, 200 / (200 + large_mean), large_count_rows),
            rng.negative_binomial(0.2, 0.04, 19),
            5,
        ]
        X = np.c_[np.ones(len(y)), np.arange(len(y)) < large_count_rows]
        fit = jg.glm_fit(X, y, family="negative_binomial")
        assert fit.loglik >= compute_profile_maxima(X[None], y[None])[0] - 1e-6, large_count_rows


@pytest.mark.parametrize("theta", [0.01, 1, 1000])
def test_theta_solves_its_score_equation(theta):
    y = np.random.default_rng(5).negative_binomial(theta, theta / (theta + 5000), 250)

    def compute_score(t):
        return (special.digamma(y + t) - special.digamma(t) - np.log1p(y.mean() / t)).sum()

    assert_close(
        jg.glm("y ~ 1", {"y": y}, family="negative_binomial").theta,
        optimize.brentq(compute_score, theta / 9, theta * 9),
    )


@pytest.mark.parametrize("y", [[0, 0, 2, 2], [0, 4, 4, 4], [2, 2, 6, 6], [2, 6, 8, 8]])
def test_counts_whose_variance_equals_their_mean_have_no_finite_theta(y):
    assert jg.glm("y ~ 1", {"y": y}, family="negative_binomial").theta == np.inf


def test_small_fixed_theta_converges_on_few_rows():
    """Far from the maximum the loss is nearly linear, so Newton steps overshoot."""
    rng, theta = np.random.default_rng(3), 0.05
    X = np.column_stack([np.ones(12), rng.normal(size=(12, 2))])
    for y in rng.negative_binomial(theta, theta / (theta + 50), (12, 2000)).T[1700:1900]:
        if np.count_nonzero(y) >= 3:  # fewer can be separated
            fit = jg.glm_fit(X, y, family=jg.NegativeBinomial(theta=theta))
            mu = fit.fitted.to_numpy()
            assert fit.status == "ok"
            assert_close(X.T @ ((y - mu) / (theta + mu)), 0, atol=1e-6)


def test_a_likelihood_without_a_maximum_is_reported():
    data = {"g": list("aaabbb"), "y": [-1, -2, -3, 4, 5, 6]}
    with pytest.warns((jg.ConvergenceWarning, jg.SeparationWarning)) as caught:
        fit = jg.glm("y ~ g", data, family="gaussian", link="log")
    assert fit.status != "ok"
    assert str(caught[0].message)[:20] in " ".join(fit.summary().split())


@pytest.mark.parametrize("flipped", [False, True])
def test_coefficient_determined_by_nearly_separated_rows_solves_its_score_equation(flipped):
    x = [2.22, 0.31, -0.2, -0.82, 0.53, -0.24, 1.28, 1.09, 0.51, 0.08, 0.54, 0.32]
    y = np.array([1, 0, 0, 0, 0, 0, 1, 1, 1, 0, 1, 0]) != flipped
    fit = jg.glm_fit(np.c_[np.ones(12), x, np.arange(12) < 3], y, family="binomial")
    eta = fit.predict(type="link")[:3]
    assert fit.status == "ok"
    assert_close(special.expit(-abs(eta[0])), special.expit(-abs(eta[1:])).sum(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("sign", [1, -1])
def test_gaussian_inverse_link_avoids_local_maxima_across_the_pole(sign):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.lognormal(size=(200, 2)), columns=["a", "b"])
    X = np.column_stack([np.ones(200), data])
    Y = pd.DataFrame((X @ [1, 1, 0.5])[:, None] * rng.gamma(8, 1 / 8, (200, 12)) + rng.normal(size=(200, 12))) * sign
    many = jg.glm_many("~ a + b", data, Y, family="gaussian", link="inverse")
    for key, y in Y.items():
        min_deviance = (
            2 * optimize.least_squares(lambda coef, y=y: y - 1 / (X @ coef), [1 / y.mean(), 0, 0], x_scale=1e-3).cost
        )
        fit = jg.glm_fit(X, y, family="gaussian", link="inverse")
        assert fit.deviance <= min_deviance * (1 + 1e-9)
        assert_close(many.coef.loc[key], fit.coef, rtol=1e-7)


def test_gaussian_inverse_link_fits_means_of_both_signs():
    fit = jg.glm("y ~ g", {"y": [9, 11, 10, -1, -2], "g": list("aaabb")}, family="gaussian", link="inverse")
    assert_close(fit.fitted, [10, 10, 10, -1.5, -1.5])


def test_inverse_gaussian_finds_the_maximum_that_fits_a_small_response():
    x, y = np.arange(12.0), np.array([0.01, 60, 30, 9, 2, 7, 4, 8, 3, 5, 9, 4])
    # Given the line's direction, the optimal scale has a closed form.
    candidate_means = 1 + np.outer(np.geomspace(1e-5, 1e5, 20_000) - 1, x / x.max())
    min_deviance = ((1 / y).sum() - (1 / candidate_means).sum(axis=1) ** 2 / (y / candidate_means**2).sum(axis=1)).min()
    fit = jg.glm("y ~ x", {"x": x, "y": y}, family="inverse_gaussian", link="identity")
    assert min_deviance * (1 - 1e-4) < fit.deviance < min_deviance * (1 + 1e-9)


def simulate_counts_with_outlier(outlier, row_count=70_000):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"x": rng.normal(size=row_count)})
    frame["y"] = rng.poisson(np.exp(0.7 + 0.4 * frame["x"]) * rng.gamma(3, 1 / 3, row_count))
    frame.loc[77] = outlier, 2
    return frame


def test_fit_converges_when_an_outlier_has_a_mean_near_overflow():
    frame = simulate_counts_with_outlier(1200)
    fit = jg.glm("y ~ x", frame, family="negative_binomial")
    X, y, mu = np.column_stack([frame["x"] ** 0, frame["x"]]), frame["y"].to_numpy(), fit.fitted.to_numpy()
    assert mu[77] > 1e160
    assert_close(X.T @ ((y - mu) / (1 + mu / fit.theta)), 0, atol=1e-4)


def test_warning_names_the_row_whose_mean_overflows():
    with pytest.warns(jg.ConvergenceWarning, match=r"too extreme to work with in 1 row \(77\)"):
        jg.glm("y ~ x", simulate_counts_with_outlier(4000), family="negative_binomial")


def test_hurdle_converges_when_the_initial_loss_is_not_finite():
    frame = simulate_counts_with_outlier(-1200)
    fit = jg.hurdle("y ~ x | 1", frame, family="negative_binomial")
    assert fit.status == "ok"
    assert 0.2 < fit.coef.iloc[1] < 0.4


def minimize_constrained(function, start, constraint):
    return optimize.minimize(function, start, method="SLSQP", constraints=constraint, tol=1e-12).fun


@pytest.mark.parametrize("seed", range(3))
def test_log_binomial_with_an_offset_matches_a_constrained_optimizer(seed):
    rng = np.random.default_rng(seed)
    X, offset = np.column_stack([np.ones(200), rng.normal(size=200)]), rng.normal(0, 1.5, 200)
    y = rng.random(200) < special.expit(1 + X[:, 1] + offset)
    with ignore_glm_warnings():
        fit = jg.glm_fit(X, y, family="binomial", link="log", offset=offset)

    def compute_deviance(coef):
        eta = np.minimum(X @ coef + offset, -1e-12)
        return -2 * np.where(y, eta, np.log(-np.expm1(eta))).sum()

    assert fit.converged
    assert_close(
        fit.deviance,
        minimize_constrained(compute_deviance, [-1 - offset.max(), 0], optimize.LinearConstraint(X, ub=-offset)),
    )


def test_identity_binomial_with_an_offset_matches_a_constrained_optimizer():
    rng = np.random.default_rng(1)
    X, offset = np.column_stack([np.ones(200), rng.normal(size=200)]), rng.uniform(-0.4, 0.4, 200)
    y = rng.random(200) < special.expit(2 * X[:, 1] - 2)
    with ignore_glm_warnings():
        fit = jg.glm_fit(X, y, family="binomial", link="identity", offset=offset)

    def compute_deviance(coef):
        return -2 * np.log(np.maximum(np.abs(X @ coef + offset - ~y), 1e-300)).sum()

    assert_close(
        fit.deviance,
        minimize_constrained(compute_deviance, [0.5, 0], optimize.LinearConstraint(X, -offset, 1 - offset)),
    )


def test_large_misspecified_inverse_gaussian_fit_solves_its_score_equations():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(70_000), rng.normal(size=(70_000, 7))])
    y = rng.gamma(4, np.exp(X @ rng.normal(0, 0.8, 8)) / 4)
    fit = jg.glm_fit(X, y, family="inverse_gaussian")
    mu = fit.fitted.to_numpy()
    assert fit.status == "ok"
    assert (np.abs(X.T @ (y - mu)) < 1e-4 * (np.abs(X).T @ y)).all()


def test_aliased_columns_are_found_across_gram_schmidt_blocks(rng):
    X, dependencies = rng.normal(size=(600, 200)) + 100, {5: [1, 2], 64: [0, 63], 130: [3, 128], 199: [70, 198]}
    for column, sources in dependencies.items():
        X[:, column] = X[:, sources] @ [2, -3]
    y, kept = rng.normal(size=600), np.delete(np.arange(200), list(dependencies))
    with ignore_glm_warnings():
        coef = jg.glm_fit(X, y, family="gaussian").coef.to_numpy()
    assert list(np.flatnonzero(np.isnan(coef))) == list(dependencies)
    assert_close(coef[kept], np.linalg.lstsq(X[:, kept], y)[0])
