"""One test for each column of a matrix, added in turn to a null model."""

from dataclasses import dataclass
from typing import Literal, override

import numpy as np
import pandas as pd

from jaxglm.fit import Fit
from jaxglm.inference.covariance import compute_two_sided_p_value
from jaxglm.inference.hypothesis import compute_deviance_drop, compute_scaled_test
from jaxglm.many.multiple_testing import TestColumns, build_test_table
from jaxglm.many.projection import Projector
from jaxglm.model import Estimate
from jaxglm.model.collection.columns import ColumnReader
from jaxglm.model.refit import refit_with_added_columns
from jaxglm.report.status import format_status_counts
from jaxglm.report.summary import describe_success
from jaxglm.report.text import Report, Reportable, build_frame_table
from jaxglm.runtime.batch_sizes import select_chunk_size
from jaxglm.runtime.progress import show_progress
from jaxglm.runtime.threads import map_parallel

type ScanTest = Literal["score", "wald", "lr"]

TEST_TITLES = {"score": "Score", "wald": "Wald", "lr": "Likelihood-ratio"}


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Reportable):
    """The result of `glm_scan`: a test for each column of `G`.

    Each property is a new Series, indexed by the column labels of `G`. It is NaN for a column without a test.

    Attributes
    ----------
    null : Fit
        The fit of the formula alone.

    Examples
    --------
    >>> import jaxglm as jg
    >>> data = jg.datasets.load("quine")
    >>> G = {"slow": data["Lrn"] == "SL", "male": data["Sex"] == "M"}
    >>> scan = jg.glm_scan("Days ~ Eth", data, G, family="poisson")
    >>> scan.status.to_dict()
    {'slow': 'ok', 'male': 'ok'}
    >>> scan.null.coef.round(3).to_dict()
    {'(Intercept)': 3.056, 'EthN': -0.556}
    """

    null: Fit
    _test: ScanTest
    _table: pd.DataFrame

    def _copy_column(self, name: str) -> pd.Series:
        if name not in self._table:
            raise AttributeError(f"test='score' does not estimate {name}. Scan with test='wald' or test='lr'.")
        return self._table[name].copy().set_axis(self._table.index.copy())

    @property
    def statistic(self) -> pd.Series:
        """The test statistics: chi-squared for `"score"`, z or t for `"wald"`, and chi-squared or F for `"lr"`."""
        return self._copy_column("statistic")

    @property
    def p_value(self) -> pd.Series:
        """The two-sided p-values."""
        return self._copy_column("p_value")

    @property
    def p_adjusted(self) -> pd.Series:
        """The Benjamini-Hochberg adjusted p-values, over the columns that have a test."""
        return self._copy_column("p_adjusted")

    @property
    def status(self) -> pd.Series:
        """The status of each column: `"ok"`, or a name such as `"rank_deficient"` or `"missing_values"`."""
        return self._copy_column("status")

    @property
    def coef(self) -> pd.Series:
        """The coefficient of each column in its refit. After `test="score"` this raises AttributeError."""
        return self._copy_column("coef")

    @property
    def se(self) -> pd.Series:
        """The standard errors of `coef`. After `test="score"` this raises AttributeError."""
        return self._copy_column("se")

    def tidy(self) -> pd.DataFrame:
        """Return the tests as one frame.

        Returns
        -------
        pandas.DataFrame
            A row for each column of `G`, with `statistic`, `p_value`, `p_adjusted` and `status`. With `test="wald"` or
            `test="lr"`, `coef` and `se` come first.

        Examples
        --------
        >>> import jaxglm as jg
        >>> data = jg.datasets.load("quine")
        >>> scan = jg.glm_scan("Days ~ Eth", data, {"male": data["Sex"] == "M"}, family="poisson")
        >>> scan.tidy().columns.tolist()
        ['statistic', 'p_value', 'p_adjusted', 'status']
        """
        return self._table.copy()

    @override
    def _build_report(self) -> Report:
        title = f"{TEST_TITLES[self._test]} tests of {len(self._table):,} columns: {format_status_counts(self.status)}."
        heading = f"{title}{describe_success(self.null._estimate.model)}\nSmallest p-values:"
        return Report.from_blocks(heading, build_frame_table(self._table.nsmallest(10, "p_value")))


def _run_score_tests(null: Estimate, projector: Projector) -> TestColumns:
    """Return the score test of each column, with theta and the dispersion fixed at those of `null`."""
    column_count = projector.column_count
    chunk_size = select_chunk_size(projector.padded_row_count // 2, column_count, projector.devices)

    def process_chunk(start: int) -> int:
        stop = min(start + chunk_size, column_count)
        projector.project_chunk(start, stop, chunk_size, keep_residuals=False)
        return stop - start

    with show_progress(column_count, "columns") as advance_progress:
        for processed_count in map_parallel(process_chunk, range(0, column_count, chunk_size)):
            advance_progress(processed_count)
    information = np.where(projector.find_untestable(), np.nan, projector.statistics.information)
    statistic, p_value = compute_scaled_test(projector.statistics.score**2 / information / null.dispersion, 1, np.inf)
    return {"statistic": statistic, "p_value": p_value, "status": projector.compute_statuses()}


def _run_refit_tests(null: Estimate, projector: Projector, test: ScanTest) -> TestColumns:
    """Refit `null` with each column added, and return the Wald or likelihood-ratio tests."""
    column_count = projector.column_count
    chunk_size = select_chunk_size(projector.padded_row_count, column_count, projector.devices)
    is_untestable = np.zeros(column_count, bool)

    # A refit adds the column's scaled residual, which spans the same model and is well conditioned.
    def read_residuals(start: int, stop: int) -> np.ndarray:
        residuals = projector.project_chunk(start, stop, chunk_size, keep_residuals=True)[: stop - start]
        is_untestable[start:stop] = projector.find_untestable(slice(start, stop))
        return residuals

    refits = refit_with_added_columns(null, column_count, read_residuals, is_untestable)
    scale = np.sqrt(projector.total_weight / np.where(is_untestable, np.nan, projector.statistics.information))
    contrast = np.eye(refits.full_rank)[-1:]  # selects the added column's coordinate
    coef = refits.evaluate_contrasts(contrast)[:, 0] * scale
    se = np.where(np.isfinite(coef), refits.compute_standard_errors(contrast)[:, 0] * scale, np.nan)
    if test == "wald":
        statistic, p_value = coef / se, compute_two_sided_p_value(coef / se, refits.reference_df)
    else:
        deviance_drop = compute_deviance_drop(refits, null.as_batch, null.model.family.estimates_shape)
        scaled_drop = np.where(np.isnan(coef), np.nan, deviance_drop / refits.dispersions)
        statistic, p_value = compute_scaled_test(scaled_drop, 1, refits.reference_df)
    status = np.where(is_untestable | refits.is_ok, projector.compute_statuses(), refits.status_names)
    return {"coef": coef, "se": se, "statistic": statistic, "p_value": p_value, "status": status}


def run_scan(null: Fit, G: ColumnReader, test: ScanTest) -> Scan:
    """Test each column of `G` as an addition to `null`."""
    estimate = null._estimate
    projector = Projector(estimate, G)
    columns = _run_score_tests(estimate, projector) if test == "score" else _run_refit_tests(estimate, projector, test)
    return Scan(null, test, build_test_table(columns, G.keys.copy(deep=True)))
