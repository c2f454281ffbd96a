"""`glm_by`, against single fits and closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
from many_support import NB, TERMS, assert_member_matches
from support import FAMILIES, assert_close, simulate_frame

import jaxglm as jg
from jaxglm.model.collection import groups


@pytest.mark.parametrize("name", ["quasipoisson", NB, "binomial"])
def test_each_group_equals_its_single_fit(name):
    data = simulate_frame(name, 200).assign(store=np.repeat([7, 3], [120, 80]), frequencies=1 + np.arange(200) % 2)
    data = data.sample(frac=1, random_state=0)
    options = {"family": FAMILIES[name], "offset": data["z"] / 5, "frequencies": "frequencies"}
    fits = jg.glm_by(f"y {TERMS}", data, by="store", **options)
    for key, rows in data.groupby("store"):
        assert_member_matches(fits, key, jg.glm(f"y {TERMS}", rows, **options | {"offset": rows["z"] / 5}))
    full, reduced = (jg.glm(f"y {terms}", rows, **options | {"offset": rows["z"] / 5}) for terms in (TERMS, "~ x"))
    assert_close(fits.test("~ x", method="lr").loc[key, "p_value"], jg.lr_test(reduced, full).p_value, 1e-6)


def test_degenerate_groups_have_their_statuses_and_keep_estimable_coefficients():
    data = simulate_frame("poisson", 100)
    frames = {
        "ok": data,
        "absent level": data.query("g != 'b'"),
        "absent reference": data.query("g != 'a'"),
        "constant": data.assign(x=2.0),
        "tiny": data[:3],
        "missing": data.assign(x=data["x"].mask(data.index < 5)),
        "empty": data.assign(y=np.nan),
        "zeros": data.assign(y=0),
    }
    with pytest.warns(jg.BatchWarning, match="7 of 8") as warnings:
        fits = jg.glm_by(
            f"y {TERMS}", pd.concat(frames, names=["store", None]).reset_index(), by="store", family="quasipoisson"
        )
    assert len(warnings) == 1
    expected_statuses = ["ok", *["rank_deficient"] * 3, "too_few_rows", "missing_values", "too_few_rows", "all_zero"]
    assert fits.status[list(frames)].tolist() == expected_statuses
    for key in ("ok", "missing"):
        assert_member_matches(fits, key, jg.glm(f"y {TERMS}", frames[key], family="quasipoisson"))
    # A coefficient keeps its meaning or is NaN: it never becomes a contrast with another level.
    estimable = {"absent level": ["(Intercept)", "x", "gc"], "absent reference": ["x"], "constant": ["gb", "gc"]}
    for key, names in estimable.items():
        fit = jg.glm(f"y {TERMS}", frames[key], family="quasipoisson")
        assert fits.coef.loc[key].dropna().index.tolist() == names
        assert_close([fits.coef.loc[key, names], fits.se.loc[key, names]], [fit.coef[names], fit.se[names]])
        assert_close([fits[key].coef, fits[key].se], [fits.coef.loc[key], fits.se.loc[key]])
        assert_close([fits[key].fitted, fits[key].predict(frames[key])], [fit.fitted] * 2)


def test_several_by_columns_give_tuple_keys_and_exclude_missing_labels():
    data = simulate_frame("poisson", 400).assign(term=["spring", "autumn"] * 200, year=np.repeat([2.0, 1.0], 200))
    data.loc[0, "year"] = np.nan
    with pytest.warns(jg.DataWarning, match="by= is missing in rows 0"):
        fits = jg.glm_by(f"y {TERMS}", data, by=["term", "year"], family="quasipoisson")
    assert list(fits) == [("autumn", 1), ("autumn", 2), ("spring", 1), ("spring", 2)]
    rows = data.query("term == 'spring' and year == 2")
    assert_member_matches(fits, ("spring", 2), jg.glm(f"y {TERMS}", rows, family="quasipoisson"))
    assert fits.tidy().iloc[1, :3].to_dict() == {"term_key": "autumn", "year": 1, "term": "x"}
    assert pickle.loads(pickle.dumps(fits)).coef.equals(fits.coef)


def test_by_takes_series_arrays_and_names_as_groupby_does():
    data = simulate_frame("poisson", 200).assign(store=np.arange(200) % 2)
    is_positive = data["x"] > 0
    for by, names in [
        ([data["store"], is_positive[::-1]], ["store", "x"]),
        (["store", is_positive.to_numpy()], ["store", "group"]),
        ([is_positive, data["x"].abs() > 0.7], ["x_0", "x_1"]),
        ([data["store"]], ["store"]),
        (data["g"].tolist(), ["group"]),
    ]:
        fits, expected = jg.glm_by("y ~ 1", data, by=by, family="poisson"), data.groupby(by)["y"].mean()
        assert list(fits) == expected.index.tolist()
        assert_close(fits.coef["(Intercept)"], np.log(expected))
        assert fits.tidy().columns[: len(names)].tolist() == names
    columns = data[["y", "x", "store"]]
    fits = jg.glm_by("y ~ .", columns, by=[data["store"], is_positive], family="poisson")
    assert fits.coef.columns.tolist() == ["(Intercept)", "x"]


@pytest.mark.parametrize("by", [[], ["g", "g"]])
def test_an_empty_or_repeated_by_raises(by):
    with pytest.raises(ValueError, match="each only once"):
        jg.glm_by("y ~ x", simulate_frame("poisson"), by=by, family="poisson")


def test_groups_of_very_unequal_size_share_few_shapes(monkeypatch):
    shapes, fit_batches = [], groups.fit_batches

    def record_shapes(tasks, *arguments):
        shapes.extend((len(task.shared.y), task.model_count) for task in tasks)
        return fit_batches(tasks, *arguments)

    monkeypatch.setattr(groups, "fit_batches", record_shapes)
    sizes = np.r_[np.arange(5, 300), 2000, 100_000]
    labels = np.repeat(np.arange(len(sizes)), sizes)
    data = pd.DataFrame({"y": np.random.default_rng(0).poisson(20, len(labels))})
    fits = jg.glm_by("y ~ 1", data, by=labels, family="poisson")
    assert_close(fits.coef["(Intercept)"], np.log(data["y"].groupby(labels).mean()))
    assert len(shapes) <= 3
    assert sum(row_count * model_count for row_count, model_count in shapes) < 4 * sizes.sum()
