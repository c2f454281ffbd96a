"""The `study` function and its result."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxglm import tuning
from jaxglm.arrays import Seed
from jaxglm.errors import (
    BatchWarning,
    check_choice,
    check_count,
    check_keywords,
    check_level,
    check_result_size,
    emit_warning,
    format_list,
)
from jaxglm.report import batch_plots
from jaxglm.report.figure_types import Axes, Figure
from jaxglm.report.text import Report, Reportable, build_frame_table
from jaxglm.resampling.refitted import check_refit_count
from jaxglm.resampling.seeds import create_private_generator
from jaxglm.runtime.progress import show_progress
from jaxglm.simulation.measures import MEASURE_NAMES, MeasureName, summarize_intervals, summarize_p_values
from jaxglm.simulation.methods import STUDY_METHODS, TEST_METHODS, IntervalEstimates, SampleBatch, StudyMethod
from jaxglm.simulation.scenarios import Coefficients, GeneratorCollection, Grid, Scenario, StudyData, build_scenarios

# Limits on the samples that one call of a generator draws. They determine the random stream, so they are not tuning
# parameters and do not depend on the device.
_MAX_ELEMENTS_PER_DRAW = 1 << 21
_MAX_SAMPLES_PER_DRAW = 1 << 14

_RESERVED_COLUMNS = {"method", "term", "truth", "failed", "variance_ratio", *MEASURE_NAMES}


@dataclass(frozen=True, eq=False, repr=False)
class Study(Reportable):
    """The performance of each method in a simulation study, as returned by `study`.

    Attributes
    ----------
    replicates : int
        The number of samples in each scenario.
    level : float
        The confidence level of the intervals. Tests reject at significance `1 - level`.

    Examples
    --------
    >>> import jaxglm as jg
    >>> poisson = jg.generators.Poisson()
    >>> result = jg.study("~ x", {"x": [0, 1] * 100}, coef=[2, 0], generators=poisson, methods="poisson", seed=0)
    >>> result.table[["method", "term", "truth", "failed"]]
        method         term  truth  failed
    0  poisson  (Intercept)    2.0       0
    1  poisson            x    0.0       0
    """

    _table: pd.DataFrame
    replicates: int
    level: float
    _axis_names: tuple[str, ...]

    @property
    def table(self) -> pd.DataFrame:
        """The measures and their Monte Carlo standard errors, by generator, grid point, method and term."""
        return self._table.copy()

    @property
    def _varying_axis_names(self) -> list[str]:
        return [name for name in self._axis_names if self._table[name].nunique() > 1]

    @check_keywords
    def plot(
        self,
        measure: MeasureName = "coverage",
        *,
        term: str | None = None,
        x: str | None = None,
        ax: Axes | np.ndarray | None = None,
    ) -> Figure:
        """Plot one measure of one term for each method, with error bars of two Monte Carlo standard errors.

        Parameters
        ----------
        measure : {"bias", "rmse", "mean_se", "sd", "se_ratio", "coverage", "size", "power"}, default "coverage"
            The column of `table` to plot.
        term : str, optional
            The name of a coefficient, or "dispersion" for the tests. The default is the last coefficient.
        x : str, optional
            The grid axis on the horizontal axis, by default the last that varies. The others define the panels.
        ax : matplotlib.axes.Axes or array of them, optional
            The axes to draw on, one for each panel. By default a new figure is created.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that contains the panels.

        Raises
        ------
        ValueError
            If an option is invalid, no method has a value of `measure`, or there would be too many panels.

        Examples
        --------
        >>> import jaxglm as jg
        >>> poisson, grid = jg.generators.Poisson(), {"n": 200, "x": [0, 0.1]}
        >>> result = jg.study("~ x", {"x": [0, 1]}, coef=[2, 0], generators=poisson, grid=grid, methods="poisson")
        >>> figure = result.plot("power")
        """
        check_choice("measure", measure, MEASURE_NAMES)
        table = self._table[self._table[measure].notna()]
        if table.empty:
            raise ValueError(f"No method in this study has a value for measure={measure!r}.")
        terms, varying_names = table["term"].unique().tolist(), self._varying_axis_names
        term = term or ([name for name in terms if name != "dispersion"] or terms)[-1]
        x = x or (varying_names or ["generator"])[-1]
        check_choice("term", term, terms)
        check_choice("x", x, self._axis_names)
        nominal = {"coverage": self.level, "size": 1 - self.level, "power": 1 - self.level, "se_ratio": 1, "bias": 0}
        panel_names = [name for name in varying_names if name != x]
        return batch_plots.plot_study(table[table["term"] == term], measure, x, panel_names, nominal.get(measure), ax)

    def _build_report(self) -> Report:
        columns = [*self._varying_axis_names, "method", "term", "bias", "se_ratio", "coverage", "power", "failed"]
        table = self._table[columns].round(3)
        title = (
            f"Study of {self.replicates:,} samples per scenario, at level {self.level:g}. "
            "Monte Carlo errors are in .table"
        )
        return Report.from_blocks(title, build_frame_table(table.set_axis([""] * len(table))))


class _StudySettings(NamedTuple):
    methods: Sequence[StudyMethod]
    replicate_count: int
    resample_count: int
    level: float


def _draw_batches(scenario: Scenario, settings: _StudySettings, rng: np.random.Generator) -> Iterator[SampleBatch]:
    """Draw the samples of `scenario`, and yield them in batches with their Poisson fits."""
    row_count = len(scenario.mu)
    batch_size = samples_per_draw = int(np.clip(_MAX_ELEMENTS_PER_DRAW // row_count, 1, _MAX_SAMPLES_PER_DRAW))
    if "bootstrap" in settings.methods:
        batch_size = max(tuning.STUDY_RESAMPLES_PER_BATCH // settings.resample_count, 1)
    for draw_start in range(0, settings.replicate_count, samples_per_draw):
        sample_count = min(samples_per_draw, settings.replicate_count - draw_start)
        Y = np.asarray(scenario.generator.draw(rng, np.broadcast_to(scenario.mu, (sample_count, row_count))), float)
        for start in range(0, len(Y), batch_size):
            yield SampleBatch(scenario.template, Y[start : start + batch_size], settings.level)


def _run_scenario(
    scenario: Scenario, settings: _StudySettings, rng: np.random.Generator, advance_progress: Callable[[int], object]
) -> Iterator[dict[str, str | float]]:
    """Apply each method to the samples of `scenario`, and yield its rows of the study's table."""
    sample_rng, resample_rng = rng.spawn(2)  # separate, so that the samples do not depend on the methods
    p_values: defaultdict[str, list[np.ndarray]] = defaultdict(list)
    intervals: defaultdict[str, list[IntervalEstimates]] = defaultdict(list)
    for batch in _draw_batches(scenario, settings, sample_rng):
        for method in settings.methods:
            if method in TEST_METHODS:
                p_values[method].append(batch.compute_p_values(method))
            else:
                intervals[method].append(batch.compute_intervals(method, settings.resample_count, resample_rng))
        advance_progress(len(batch.Y))

    mu, terms = scenario.mu, scenario.template.observations.design.names
    variance = scenario.generator.variance(mu)
    for method in settings.methods:
        labels = _build_axis_labels(scenario) | {"variance_ratio": np.mean(variance) / mu.mean(), "method": method}
        if method in TEST_METHODS:
            measures = summarize_p_values(np.concatenate(p_values[method]), settings.level, np.allclose(variance, mu))
            yield {**labels, "term": "dispersion", "truth": np.nan, **measures}
            continue
        estimates = IntervalEstimates._make(map(np.concatenate, zip(*intervals[method], strict=True)))
        for index, (term, truth) in enumerate(zip(terms, scenario.coef, strict=True)):
            yield {**labels, "term": term, "truth": truth, **summarize_intervals(estimates, index, truth)}


def _build_axis_labels(scenario: Scenario) -> dict[str, str | float]:
    """Return the labels of `scenario`, with the suffix `_value` on a name that the table reserves, such as "size"."""
    return {f"{name}_value" if name in _RESERVED_COLUMNS else name: value for name, value in scenario.labels.items()}


def _check_study_size(scenarios: Sequence[Scenario], settings: _StudySettings) -> None:
    """Raise ValueError if the results of one scenario, or the resamples of one sample, exceed the size limit."""
    methods, replicate_count, resample_count, _ = settings
    term_count = max(len(scenario.coef) for scenario in scenarios)
    interval_element_count = len(IntervalEstimates._fields) * term_count
    elements_per_sample = sum(1 if method in TEST_METHODS else interval_element_count for method in methods)
    element_count = int(replicate_count) * elements_per_sample
    check_result_size(f"replicates={replicate_count:,}", element_count, "Use fewer replicates.")
    if "bootstrap" in methods:
        check_refit_count(f"resamples={resample_count:,}", resample_count, term_count, "Use fewer resamples.")


@check_keywords
def study(
    formula: str,
    data: StudyData,
    *,
    coef: Coefficients,
    generators: GeneratorCollection,
    grid: Grid | None = None,
    methods: StudyMethod | Sequence[StudyMethod] = ("poisson", "quasipoisson", "negative_binomial", "sandwich"),
    replicates: int = 1000,
    resamples: int = 500,
    level: float = 0.95,
    seed: Seed = None,
) -> Study:
    """Simulate counts from a known log-linear model, and measure the performance of each method on the same samples.

    A scenario is one generator at one point of the grid.

    Parameters
    ----------
    formula : str
        The terms, without a response, as in `"~ treated + age"`.
    data : DataFrame, dict or callable
        The predictors, whose rows are repeated or subsampled at equal intervals to each `n`, or a function `(n, rng)`
        that returns them. All samples of one size have the same design.
    coef : sequence or dict
        The true coefficients, in order or by name. Those that a dict omits are zero.
    generators : Generator, Fit, callable, or a list or dict of them
        The response distributions: instances from `jaxglm.generators`, fits, or functions `(rng, mu)`. The keys of a
        dict are their labels.
    grid : dict, optional
        The values of `"n"`, of a coefficient, of a generator's parameter, or of `"dispersion"`, which sets each
        generator's variance to that multiple of the average mean.
    methods : str or sequence of str, default ("poisson", "quasipoisson", "negative_binomial", "sandwich")
        The Wald intervals `"poisson"`, `"quasipoisson"`, `"negative_binomial"` and `"negative_binomial1"`; the Poisson
        fit with `"sandwich"` (HC3) or `"bootstrap"` (percentile) intervals; and the overdispersion tests
        `"farrington"`, `"pearson"`, `"score"`, `"cameron_trivedi"` and `"lr"`.
    replicates : int, default 1000
        The number of samples in each scenario, at least 2.
    resamples : int, default 500
        The number of case resamples of each sample for the method `"bootstrap"`, at least 2.
    level : float, default 0.95
        The confidence level of the intervals. Tests reject at significance `1 - level`.
    seed : int or numpy.random.Generator, optional
        The seed, or anything else that `numpy.random.default_rng` accepts.

    Returns
    -------
    Study
        The bias, standard errors, coverage, size and power of each method in each scenario.

    Raises
    ------
    DataError
        If a design is rank deficient, or has no residual degrees of freedom.
    TypeError
        If `grid` is not a dict, or one of `generators` has an unsupported type.
    ValueError
        If an option is invalid, or the study exceeds a size limit.

    Warns
    -----
    BatchWarning
        If a method has no finite estimate in more than 1% of the samples of a scenario.

    Examples
    --------
    With a variance of four times the mean, Poisson 95% intervals cover the truth in about 70% of the samples.

    >>> import jaxglm as jg
    >>> generator = jg.generators.NegativeBinomial1(phi=3)
    >>> result = jg.study("~ x", {"x": [0, 1]}, coef=[2, 0], generators=generator, grid={"n": 200}, seed=0)
    >>> result.table.query("term == 'x' and method == 'poisson'")["coverage"].round(1).item()
    0.7
    """
    methods = list(dict.fromkeys([methods] if isinstance(methods, str) else methods))
    if not methods:
        raise ValueError(f"methods= must contain at least one of {format_list(STUDY_METHODS, max_items=12)}.")
    for method in methods:
        check_choice("method", method, STUDY_METHODS)
    check_count("replicates", replicates, minimum=2)
    check_count("resamples", resamples, minimum=2)
    check_level(level)
    settings, rng = _StudySettings(methods, replicates, resamples, level), create_private_generator(seed)
    design_seed = int(rng.integers(2**63))
    scenarios = build_scenarios(formula, data, coef, generators, {} if grid is None else grid, design_seed)
    _check_study_size(scenarios, settings)
    rows: list[dict[str, str | float]] = []
    with show_progress(replicates * len(scenarios), "samples", counts_nested=False) as advance_progress:
        for scenario, scenario_rng in zip(scenarios, rng.spawn(len(scenarios)), strict=True):
            rows += _run_scenario(scenario, settings, scenario_rng, advance_progress)
    table = pd.DataFrame(rows)
    if (max_failed_count := table["failed"].max()) > replicates / 100:
        emit_warning(
            f"In up to {max_failed_count:,} of {replicates:,} samples a method had no finite estimate. Those are "
            "counted in `failed` and omitted from the measures, which can bias them.",
            BatchWarning,
        )
    return Study(table, replicates, level, tuple(_build_axis_labels(scenarios[0])))
