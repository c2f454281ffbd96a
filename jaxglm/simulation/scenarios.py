"""The scenarios of a study: a design, true coefficients and a generator at each point of the grid."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from numbers import Real
from typing import cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxglm.design import FrameLike, Observations, read_formula
from jaxglm.errors import DataError, check_choice, check_count, format_list
from jaxglm.families import Poisson
from jaxglm.fit import Fit
from jaxglm.inference.distribution import count_elements
from jaxglm.linalg.basis import compute_orthonormal_basis
from jaxglm.model import Model
from jaxglm.model.specification import build_model
from jaxglm.simulation.generators import Custom, DrawFunction, Fitted, Generator

type StudyData = FrameLike | Callable[[int, np.random.Generator], FrameLike]
type Coefficients = Mapping[str, float] | Sequence[float] | np.ndarray | pd.Series
type GeneratorLike = Generator | Fit | DrawFunction
type GeneratorCollection = GeneratorLike | Sequence[GeneratorLike] | Mapping[str, GeneratorLike]
type Grid = Mapping[str, ArrayLike]

_MAX_SCENARIOS = 10_000
_MAX_ROWS = 10_000_000
_MAX_MEAN = 1e12


@dataclass(frozen=True, eq=False)
class Scenario:
    """One generator at one point of the grid."""

    labels: dict[str, str | float]  # the generator's label, the sample size and the value on each axis
    template: Model  # a Poisson model on the design, with a placeholder response
    coef: np.ndarray
    mu: np.ndarray
    generator: Generator


def _as_generator(value: object) -> Generator:
    if isinstance(value, Generator):
        return value
    if isinstance(value, Fit):
        return Fitted(value)
    if isinstance(value, type) or not callable(value):
        raise TypeError(
            "Each of generators= must be an instance such as jaxglm.generators.Poisson(), a fit or a function "
            f"(rng, mu), not {value!r}."
        )
    return Custom(value)


def _label_generators(generators: GeneratorCollection) -> dict[str, Generator]:
    """Return `generators` by label: a dict's key, or else the class or function name, or the repr if that repeats."""
    values: list[object]
    if isinstance(generators, Mapping):
        labels, values = list(map(str, generators)), list(generators.values())
    else:
        values = list(generators) if isinstance(generators, list | tuple) else [generators]
        names = [getattr(value, "__name__", type(_as_generator(value)).__name__) for value in values]
        labels = [
            repr(value) if names.count(name) > 1 and isinstance(value, Generator) else name
            for name, value in zip(names, values, strict=True)
        ]
    if not values:
        raise ValueError("generators= must contain at least one generator.")
    generators_by_label = dict(zip(labels, map(_as_generator, values), strict=True))
    if len(generators_by_label) < len(values):
        raise ValueError(f"generators= has duplicate labels: {format_list(labels)}. Pass a dict with distinct keys.")
    return generators_by_label


def _read_observations(formula: str, data: StudyData, n: int | None, seed: int) -> Observations:
    """Return the design rows for sample size `n`. The rows of a frame are repeated or subsampled at equal intervals."""
    if n is not None:
        check_count("n", n, minimum=2)
        if n > _MAX_ROWS:
            raise ValueError(f"A study is limited to n = {_MAX_ROWS:,}, but the grid has n = {n:,}.")
    if callable(data):
        if n is None:
            raise ValueError("When data is a function (n, rng), grid= must specify 'n'.")
        return read_formula(formula, data(n, np.random.default_rng(seed)), needs_response=False)
    observations = read_formula(formula, data, needs_response=False)
    if n is None:
        return observations
    return observations.take_rows((2 * np.arange(n) + 1) * len(observations.row_indices) // (2 * n), dropped={})


def _build_template(observations: Observations) -> Model:
    """Return a Poisson model on `observations`, which must have full rank and residual degrees of freedom."""
    design = observations.design
    row_count, column_count = design.shape
    is_aliased = compute_orthonormal_basis(design.to_dense()).aliased
    if is_aliased.any() or row_count <= column_count:
        inestimable = format_list(np.array(design.names)[is_aliased]) or "the standard errors"
        raise DataError(
            f"With n = {row_count:,}, the design cannot estimate {inestimable}. Use more rows or fewer terms."
        )
    return build_model(observations, Poisson(), np.zeros(row_count))


def _read_coefficients(coef: Coefficients, names: tuple[str, ...]) -> dict[str, float]:
    """Return `coef` by name, in the order of `names`."""
    if isinstance(coef, Mapping | pd.Series):
        for name in dict(coef):
            check_choice("coefficient", name, names)
        return dict.fromkeys(names, 0.0) | dict(coef)
    if np.shape(coef) != (len(names),):
        raise ValueError(
            f"coef must be a dict by name, or have a value for each of {format_list(names, max_items=12)}."
        )
    return dict(zip(names, coef, strict=True))


def _read_grid(grid: Grid, generator_count: int) -> dict[str, list[float]]:
    """Return the values on each axis of `grid`."""
    if not isinstance(grid, Mapping):
        raise TypeError(f"grid must be a dict of values by name, as in {{'n': [50, 100]}}, not {grid!r}.")
    scenario_count = prod(map(count_elements, grid.values())) * generator_count
    if not 0 < scenario_count <= _MAX_SCENARIOS:
        raise ValueError(
            f"grid= and generators= must define from 1 to {_MAX_SCENARIOS:,} scenarios, not {scenario_count:,}."
        )
    axes = {name: np.ravel(values).tolist() for name, values in grid.items()}
    for name, values in axes.items():
        if not all(isinstance(value, Real) for value in values) or len(set(values)) < len(values):
            raise ValueError(f"grid[{name!r}] must be distinct numbers, not {format_list(values)}.")
    return axes


def _check_axes(axis_names: Collection[str], coef_names: Sequence[str], generators: Iterable[Generator]) -> None:
    """Raise ValueError if one of `axis_names` is unknown, ambiguous, or in conflict with the axis "dispersion"."""
    parameter_names = list(dict.fromkeys([*generator.parameters() for generator in generators]))
    valid_names = ["n", "dispersion", *coef_names, *parameter_names]
    for name in axis_names:
        check_choice("grid axis", name, valid_names)
        if valid_names.count(name) > 1:
            raise ValueError(f"The grid axis {name!r} is also the name of a coefficient. Rename that column.")
        if name in parameter_names and "dispersion" in axis_names:
            raise ValueError(f"'dispersion' sets each generator's parameter, so the grid cannot vary {name!r} too.")


def _build_scenario(
    label: str, generator: Generator, grid_point: dict[str, float], template: Model, coef: Coefficients
) -> Scenario:
    """Return the scenario in which `grid_point` overrides `coef` and the parameters of `generator`."""
    design = template.observations.design
    default_coef = _read_coefficients(coef, design.names)
    true_coef = np.array([grid_point.get(name, value) for name, value in default_coef.items()], float)
    with np.errstate(over="ignore", invalid="ignore"):
        mu = np.exp(design.to_dense() @ true_coef + template.offset)
    if not (mu < _MAX_MEAN).all():
        raise ValueError(f"coef gives means that are NaN or above {_MAX_MEAN:g}. Coefficients are on the log scale.")
    varied_names = grid_point.keys() & generator.parameters().keys()
    generator = replace(generator, **{name: grid_point[name] for name in varied_names})
    if "dispersion" in grid_point:
        generator = generator.with_dispersion(grid_point["dispersion"], float(mu.mean()))
    return Scenario({"generator": label, "n": len(mu), **grid_point}, template, true_coef, mu, generator)


def build_scenarios(
    formula: str, data: StudyData, coef: Coefficients, generators: GeneratorCollection, grid: Grid, seed: int
) -> list[Scenario]:
    """Return a scenario for each combination of one of `generators` and one point of `grid`."""
    generators_by_label = _label_generators(generators)
    axes = _read_grid(grid, len(generators_by_label))
    sample_sizes = cast(list[int | None], axes.get("n", [None]))  # `_read_observations` rejects other numbers
    templates: dict[float | None, Model] = {
        n: _build_template(_read_observations(formula, data, n, seed)) for n in sample_sizes
    }
    for template in templates.values():
        _check_axes(axes, template.observations.design.names, generators_by_label.values())
    grid_points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    return [
        _build_scenario(label, generator, grid_point, templates[grid_point.get("n")], coef)
        for (label, generator), grid_point in product(generators_by_label.items(), grid_points)
    ]
