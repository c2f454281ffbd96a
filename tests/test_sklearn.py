"""The estimators follow scikit-learn's conventions and match its unpenalised models."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import assert_close, simulate_frame

from jaxglm import DataWarning
from jaxglm.sklearn import GLMClassifier, GLMRegressor


@pytest.mark.filterwarnings("ignore::jaxglm.GLMWarning")  # their data are often separated, or not counts
@parametrize_with_checks([GLMRegressor(), GLMRegressor("poisson"), GLMClassifier()])
def test_estimator_passes_the_scikit_learn_check(estimator, check):
    check(estimator)


UNPENALISED = {"alpha": 0} if "alpha" in LogisticRegression().get_params() else {"C": np.inf}


@pytest.mark.parametrize(
    ("family", "estimator", "reference"),
    [
        ("poisson", GLMRegressor("poisson"), PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12)),
        ("binomial", GLMClassifier(), LogisticRegression(**UNPENALISED, solver="newton-cholesky", tol=1e-12)),
    ],
)
def test_results_equal_the_unpenalised_models_of_scikit_learn(family, estimator, reference):
    data = simulate_frame(family)
    X = data[["x", "z"]]
    for model in (estimator, reference):
        model.fit(X, data["y"], sample_weight=data["t"])
    assert_close(estimator.coef_, reference.coef_)
    assert_close(estimator.intercept_, reference.intercept_)
    assert_close(estimator.predict(X), reference.predict(X))


def test_a_grid_search_over_a_pipeline_selects_the_true_link():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(240, 2))
    y = rng.normal(np.exp(1 + X[:, 0]), 0.2)
    search = GridSearchCV(
        make_pipeline(StandardScaler(), GLMRegressor()), {"glmregressor__link": ["identity", "log"]}, cv=3
    )
    assert search.fit(X, y).best_params_ == {"glmregressor__link": "log"}


def test_the_fit_is_labelled_by_feature():
    data = simulate_frame("poisson")
    for X, names in [(data[["z", "x"]], ["z", "x"]), (sparse.csr_array(data[["z", "x"]].to_numpy()), ["x1", "x2"])]:
        model = GLMRegressor("poisson").fit(X, data["y"])
        assert model.fit_.coef.index.tolist() == ["(Intercept)", *names]
        assert_close(model.fit_.coef[names], model.coef_)


@pytest.mark.parametrize("estimator", [GLMRegressor(), GLMClassifier()])
def test_a_nan_weight_raises(estimator):
    data = simulate_frame("binomial")
    with pytest.raises(ValueError, match="sample_weight contains NaN"):
        estimator.fit(data[["x"]], data["y"], sample_weight=data["t"].where(data.index != 3))


def test_a_mean_beyond_the_pole_of_the_link_becomes_the_largest_fitted_mean():
    x = np.linspace(0, 2, 40)
    model = GLMRegressor("gamma").fit(x[:, None], 1 / (1 - 0.4 * x))
    with pytest.warns(DataWarning, match="in rows 1\\."):
        assert_close(model.predict([[1.0], [3.0]]), [1 / 0.6, 5])
