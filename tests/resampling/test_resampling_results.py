"""Seeds, immutability and size limits of the results of resampling and simulation."""

import pickle
from copy import deepcopy
from functools import cache

import numpy as np
import pandas as pd
import pytest
from support import assert_close, simulate_frame

import jaxglm as jg
from jaxglm import errors

STATELESS_SEEDS = {"int": 3, "list": [1, 2], "SeedSequence": np.random.SeedSequence(3)}
SEED_FACTORIES = {
    "BitGenerator": lambda: np.random.PCG64(0),
    "Generator": lambda: np.random.default_rng(0),
    "jumped": lambda: np.random.Generator(np.random.PCG64(0).jumped()),
    "keyed": lambda: np.random.Generator(np.random.Philox(key=1)),
    "RandomState": lambda: np.random.RandomState(0),
}


@cache
def get_fit():
    return jg.glm("y ~ x", simulate_frame("poisson"), family="poisson")


def run_study(**options):
    options = {"methods": ["poisson"], "replicates": 20, "grid": {"n": 40}} | options
    return jg.study("~ x", {"x": [0, 1]}, coef=[1, 0], generators=jg.generators.Poisson(), **options)


SEEDED_CALLS = {
    "bootstrap": lambda seed: get_fit().bootstrap(20, seed=seed).coef,
    "kfold": lambda seed: get_fit().kfold(4, seed=seed).predictions,
    "compare": lambda seed: jg.compare(get_fit(), get_fit(), cv=4, seed=seed, names=["a", "b"]),
    "study": lambda seed: run_study(seed=seed).table,
    "bootstrap_mean_variance": lambda seed: jg.bootstrap_mean_variance(np.arange(30), 20, seed=seed).table,
}


@pytest.mark.parametrize("name", SEEDED_CALLS)
def test_equal_seeds_give_equal_results_and_only_stateful_seeds_advance(name):
    run_with_seed = SEEDED_CALLS[name]
    for seed in STATELESS_SEEDS.values():
        assert run_with_seed(seed).equals(run_with_seed(seed))
    assert STATELESS_SEEDS["SeedSequence"].n_children_spawned == 0
    for create_seed in SEED_FACTORIES.values():
        first_result = run_with_seed(seed := create_seed())
        assert first_result.equals(run_with_seed(create_seed()))
        assert not first_result.equals(run_with_seed(seed))


@pytest.mark.parametrize("kind", SEED_FACTORIES)
def test_compare_gives_every_fit_the_folds_of_kfold(kind):
    assert_close(
        SEEDED_CALLS["compare"](SEED_FACTORIES[kind]())["mse"], get_fit().kfold(4, seed=SEED_FACTORIES[kind]()).mse
    )


@pytest.mark.parametrize("kind", SEED_FACTORIES)
def test_later_draws_from_the_seed_do_not_change_a_studentized_interval(kind):
    expected = get_fit().bootstrap(20, seed=SEED_FACTORIES[kind]()).confint(0.8, method="studentized")
    result = get_fit().bootstrap(20, seed=(seed := SEED_FACTORIES[kind]()))
    np.random.default_rng(seed).random(5)
    assert_close(result.confint(0.8, method="studentized"), expected)


def mutate_in_place(value):
    """Rename the axes of a pandas object, and overwrite its values."""
    for axis in [value] if isinstance(value, pd.Index) else value.axes:
        axis.name = "mutated"
    if not isinstance(value, pd.Index):
        value.iloc[0] = value.iloc[-1]


def test_mutating_a_returned_object_changes_no_result():
    fit = get_fit()
    bootstrap, cv, variance = fit.bootstrap(20, seed=0), fit.kfold(4, seed=0), fit.mean_variance(bins=4)
    study, refit_attributes = run_study(seed=0), ["coef", "theta", "phi", "dispersion", "status"]
    attributes = {
        bootstrap: [*refit_attributes, "se"],
        cv: [*refit_attributes, "fold_mse", "predictions", "unscored"],
        variance: ["table", "sizes"],
        study: ["table"],
    }

    def collect_outputs():
        values = [getattr(result, name) for result, names in attributes.items() for name in names]
        return [*values, bootstrap.confint(), fit.probabilities(), fit.simulate(2, seed=0)]

    def mutate_parameters(parameters):
        mutate_in_place(parameters)
        return 0

    expected = [repr(value) for value in deepcopy(collect_outputs())]
    for value in collect_outputs():
        mutate_in_place(value)
    bootstrap.confint(of=mutate_parameters)
    assert [repr(value) for value in collect_outputs()] == expected


def test_pickle_does_not_contain_the_labels_of_clusters_or_strata():
    labels = np.array([f"PRIVATE-{row % 8}" for row in range(80)])
    result = get_fit().bootstrap(20, kind="cluster", cluster=labels, strata=labels < "PRIVATE-4", seed=0)
    assert b"PRIVATE" not in pickle.dumps(result)


@pytest.mark.parametrize(
    "request_result",
    [
        lambda: get_fit().bootstrap(10**10),
        lambda: get_fit().bootstrap(np.int64(2**62)),
        lambda: get_fit().bootstrap(indices=np.broadcast_to(np.arange(80), (10**9, 80))),
        lambda: jg.glm("y ~ x", simulate_frame("poisson"), family="poisson", frequencies=np.full(80, 10**7)).kfold(
            10**7
        ),
        lambda: get_fit().simulate(np.int64(2**62)),
        lambda: get_fit().probabilities(counts=range(10**30)),
        lambda: get_fit().rootogram(max_count=10**30),
        lambda: get_fit().mean_variance(bins=10**10),
        lambda: jg.mean_variance([1, 2], by=[0.5, 1.5], bins=range(10**10)),
        lambda: jg.bootstrap_mean_variance([1, 2], 10**10),
        lambda: jg.generators.Poisson().sample(range(10**10)),
        lambda: run_study(replicates=10**10),
        lambda: run_study(methods="bootstrap", resamples=10**10),
    ],
)
def test_oversize_request_is_rejected(request_result):
    with pytest.raises(ValueError, match=r"the limit is [\d,]+"):
        request_result()


def test_covariances_of_a_studentized_interval_count_towards_the_size_limit(monkeypatch):
    monkeypatch.setattr(errors, "MAX_RESULT_ELEMENTS", 250)
    result = get_fit().bootstrap(20, seed=0)
    with pytest.raises(ValueError, match=r"studentized.*the limit is 250"):
        result.confint(method="studentized")
