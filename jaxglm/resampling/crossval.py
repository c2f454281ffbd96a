"""Cross-validation in which every fold is an exact refit."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import pandas as pd

from jaxglm.arrays import Seed
from jaxglm.design import ColumnLike
from jaxglm.design.retention import compact_index
from jaxglm.errors import BatchWarning, DataError, check_count, check_result_size, emit_warning, format_list
from jaxglm.inference.diagnostics import compute_roc_curve
from jaxglm.model import Estimate, Estimates
from jaxglm.model.held_out import HeldOutRows, compute_held_out_eta
from jaxglm.model.refit import (
    MAX_EXPANDED_ROWS,
    MultiplicityCounter,
    create_counter,
    get_min_detail,
    refit_leaving_out,
    refit_weighted,
)
from jaxglm.report.status import format_status_counts, warn_failed_models
from jaxglm.report.text import Report, build_frame_table
from jaxglm.resampling.losses import average_losses, evaluate_held_out_rows
from jaxglm.resampling.refitted import RefitResult, Refits, check_refit_count

type ScoreName = Literal["mse", "mae", "deviance", "log_score"]
SCORE_NAMES: tuple[ScoreName, ...] = get_args(ScoreName.__value__)

_MAX_HYPERGEOMETRIC_POPULATION = 10**9  # the exclusive limit of NumPy's sampler


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(RefitResult):
    """Held-out predictions and their scores, as returned by `Fit.loocv` and `Fit.kfold`.

    Lower is better for every score except `auc`. Each row whose fold determines its prediction is scored, even if its
    loss is infinite; `unscored` lists the other rows.

    Examples
    --------
    >>> import jaxglm as jg
    >>> result = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson").kfold(5, seed=0)
    >>> round(result.mae), result.coef.shape
    (12, (5, 2))
    """

    _refits: Refits
    _held_out: HeldOutRows
    _eta: np.ndarray

    @cached_property
    def _row_values(self) -> dict[str, np.ndarray]:
        """The mean and each loss of every held-out row; NaN if it is not scored."""
        model, shape = self._refits.estimate.model, self._refits.estimates.output.shape
        fold, row, _ = self._held_out
        # The shape is NaN in a fold whose rows are all separated, where it does not affect the likelihood.
        family = model.family.with_shape(None if shape is None else np.nan_to_num(shape)[fold])
        return evaluate_held_out_rows(model, family, row, self._eta, self._refits.dispersion.to_numpy()[fold])

    def _average_by_group(self, name: ScoreName | Literal["mean"], groups: np.ndarray, labels: pd.Index) -> pd.Series:
        """Average the scored rows' values of `name` within `groups`, which index `labels`."""
        values = self._row_values[name]
        multiplicities = np.where(np.isnan(values), 0, self._held_out.multiplicities)
        counts = np.bincount(groups, multiplicities, len(labels))
        totals = np.bincount(groups, multiplicities * np.where(multiplicities > 0, values, 0), len(labels))
        return pd.Series(totals / np.where(counts > 0, counts, np.nan), labels.copy())

    def _compute_score(self, name: ScoreName) -> float:
        return average_losses(self._row_values[name], self._held_out.multiplicities)

    @property
    def mse(self) -> float:
        """The mean squared error, pooled over the rows and unweighted."""
        return self._compute_score("mse")

    @property
    def mae(self) -> float:
        """The mean absolute error, pooled over the rows and unweighted."""
        return self._compute_score("mae")

    @property
    def deviance(self) -> float:
        """The held-out deviance per observation, each at its fold's theta."""
        return self._compute_score("deviance")

    @property
    def log_score(self) -> float:
        """The negative held-out log-likelihood per observation. NaN if the family has no likelihood."""
        return self._compute_score("log_score")

    @property
    def auc(self) -> float:
        """The area under the ROC curve of the pooled predictions. NaN unless the family is binomial."""
        model, (_, row, multiplicities) = self._refits.estimate.model, self._held_out
        if not model.family.is_binomial:
            return np.nan
        return compute_roc_curve(model.y[row], self._row_values["mean"], model.prior_weights[row] * multiplicities).area

    @property
    def fold_mse(self) -> pd.Series:
        """The mean squared error within each fold."""
        return self._average_by_group("mse", self._held_out.fold_indices, self._refits.labels).rename("mse")

    @property
    def predictions(self) -> pd.Series:
        """The mean of each row, as predicted by the refit that holds it out."""
        labels = self._refits.estimate.model.observations.labels
        return self._average_by_group("mean", self._held_out.row_indices, labels).rename("fit")

    @property
    def unscored(self) -> pd.Index:
        """The labels of the rows that no score includes."""
        rows = np.unique(self._held_out.row_indices[np.isnan(self._row_values["mean"])])
        return self._refits.estimate.model.observations.labels[rows]

    def _build_report(self) -> Report:
        scores = pd.DataFrame([{name: getattr(self, name) for name in (*SCORE_NAMES, "auc")}], [""]).dropna(axis=1)
        unscored = f"; rows not scored: {format_list(self.unscored)}" if len(self.unscored) else ""
        title = f"Cross-validation over {len(self.status):,} folds ({format_status_counts(self.status)}{unscored})"
        return Report.from_blocks(title, build_frame_table(scores))


def _build_result(estimate: Estimate, folds: Estimates, held_out: HeldOutRows, labels: pd.Index) -> CrossValidation:
    """Predict `held_out` from `folds`, and warn of folds that are not ordinary fits and of unscored rows."""
    eta = compute_held_out_eta(estimate, folds, held_out)
    result = CrossValidation(Refits(estimate, folds, labels), held_out, eta)
    unscored = result.unscored
    consequence = (
        f"{len(unscored):,} rows have no prediction from their fold, and are not scored: {format_list(unscored)}."
        if len(unscored)
        else "Every row still has a prediction, and is scored."
    )
    if not warn_failed_models(result.status, "folds", consequence) and len(unscored):
        emit_warning(consequence, BatchWarning)
    return result


def run_leave_one_out(estimate: Estimate) -> CrossValidation:
    """Cross-validate `estimate` with one fold for each row, which serves all the observations of that row."""
    model = estimate.model
    rows = np.flatnonzero(model.frequencies)
    held_out = HeldOutRows(np.arange(len(rows)), rows, model.frequencies[rows])
    folds = refit_leaving_out(estimate, rows, get_min_detail(estimate))
    labels = compact_index(model.observations.labels[rows])
    return _build_result(estimate, folds, held_out, labels)


def run_k_fold(estimate: Estimate, k: int | None, folds: ColumnLike | None, seed: Seed) -> CrossValidation:
    """Cross-validate `estimate` on `k` balanced random folds, or on the folds that `folds` labels."""
    if folds is None:
        return refit_folds(estimate, *draw_folds(estimate, 10 if k is None else k, seed))
    if k is not None or seed is not None:
        raise ValueError("folds= specifies the folds, so neither k= nor seed= can be passed with it.")
    return refit_folds(estimate, *_read_folds(estimate, folds))


def refit_folds(estimate: Estimate, held_out: HeldOutRows, labels: pd.Index) -> CrossValidation:
    """Refit `estimate` without each fold of `held_out` in turn."""
    model = estimate.model
    fold_starts = np.searchsorted(held_out.fold_indices, np.arange(len(labels) + 1))

    def build_counter(start: int, stop: int) -> MultiplicityCounter:
        fold, row, held_out_counts = (array[fold_starts[start] : fold_starts[stop]] for array in held_out)
        training_counts = np.tile(model.frequencies, (stop - start, 1))
        training_counts[fold - start, row] -= held_out_counts
        return create_counter(training_counts)

    folds = refit_weighted(estimate, len(labels), build_counter, get_min_detail(estimate), "folds")
    return _build_result(estimate, folds, held_out, labels)


def draw_folds(estimate: Estimate, k: int, seed: Seed) -> tuple[HeldOutRows, pd.Index]:
    """Assign the observations to `k` random folds, as if each row were repeated by its frequency."""
    check_count("k", k, minimum=2)
    frequencies, rng = estimate.model.frequencies, np.random.default_rng(seed)
    row_count, total_count = len(frequencies), int(frequencies.sum())
    if k > total_count:
        raise ValueError(f"k={k} exceeds the number of observations, {total_count:,}.")
    check_refit_count(f"k={k:,}", k, estimate.basis.rank, "Use fewer folds.")
    labels, counts = pd.RangeIndex(k, name="fold"), frequencies.astype(np.int64)
    if total_count <= max(MAX_EXPANDED_ROWS, row_count):
        keys = rng.permutation(total_count) % k * row_count + np.repeat(np.arange(row_count), counts)
        keys, multiplicities = np.unique(keys, return_counts=True)
        return HeldOutRows(keys // row_count, keys % row_count, multiplicities.astype(float)), labels
    if total_count >= _MAX_HYPERGEOMETRIC_POPULATION:
        raise ValueError(
            f"Random folds are limited to {_MAX_HYPERGEOMETRIC_POPULATION:,} observations, "
            f"but there are {total_count:,}. Pass folds= instead."
        )
    check_result_size(f"k={k:,} with {row_count:,} rows that have frequencies", int(k) * row_count, "Use fewer folds.")
    fold_counts = np.zeros((k, row_count), np.int64)
    for fold in range(k):
        fold_counts[fold] = rng.multivariate_hypergeometric(counts, len(range(fold, total_count, k)))
        counts -= fold_counts[fold]
    folds, rows = np.nonzero(fold_counts)
    return HeldOutRows(folds, rows, fold_counts[folds, rows].astype(float)), labels


def _read_folds(estimate: Estimate, folds: ColumnLike) -> tuple[HeldOutRows, pd.Index]:
    """Return the folds that the labels `folds` define, in sorted label order."""
    model = estimate.model
    codes, labels = model.observations.read_grouping(folds, "folds")
    rows = np.flatnonzero(model.frequencies)
    if (missing_rows := rows[codes[rows] < 0]).size:
        missing_labels = format_list(model.observations.labels[missing_rows])
        raise DataError(f"folds= is missing in rows {missing_labels}. Assign every row to a fold.")
    used_codes, fold = np.unique(codes[rows], return_inverse=True)
    if len(used_codes) < 2:
        raise DataError("folds= has one value in all the rows used, but cross-validation requires at least two.")
    order = np.argsort(fold, kind="stable")
    return HeldOutRows(fold[order], rows[order], model.frequencies[rows[order]]), labels[used_codes].rename("fold")
