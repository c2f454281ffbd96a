"""The public functions that fit many models in one call."""

from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxglm.design import ColumnLike, FrameLike, read_formula
from jaxglm.design.frames import Table
from jaxglm.errors import check_choice, check_keywords
from jaxglm.families import Family, FamilyName, Link, LinkName, as_family
from jaxglm.fit import fit_model
from jaxglm.many.results import Fits
from jaxglm.many.scan import TEST_TITLES, Scan, ScanTest, run_scan
from jaxglm.model import specify_model
from jaxglm.model.collection.base import ModelCollection
from jaxglm.model.collection.columns import ColumnReader, MatrixLike
from jaxglm.model.collection.groups import GroupCollection, GroupingLike, split_grouping_variables
from jaxglm.model.collection.responses import ResponseCollection
from jaxglm.model.specification import build_model
from jaxglm.report.status import warn_failed_models
from jaxglm.runtime.settings import FloatDType, is_float32

_WARNING_ADVICE = "See `status`. What cannot be estimated is NaN or infinite, and the others are unaffected."


def _fit_collection(collection: ModelCollection, cox_reid: bool) -> Fits:
    """Fit every model of `collection`, and emit one warning for those whose status is not "ok"."""
    if cox_reid and not collection.supports_cox_reid:
        raise ValueError(
            "cox_reid=True requires family='negative_binomial' with one estimated theta for each model, "
            f"got the {collection.template.family.name} family."
        )
    fits = Fits(collection, cox_reid)
    warn_failed_models(fits.status, "models", _WARNING_ADVICE)
    return fits


def _has_several_columns(option: ColumnLike | MatrixLike | None) -> bool:
    """Return whether `option` is a matrix with a column for each model, and not one value for each row."""
    shape = np.shape(cast(ArrayLike, option))
    return len(shape) == 2 and shape[1] > 1


def _find_column_name(data: FrameLike, variable: ColumnLike) -> str | None:
    """Return the name of the column of `data` that the grouping `variable` names or equals, if any."""
    if isinstance(variable, pd.Series) and isinstance(data, pd.DataFrame):
        return str(variable.name) if variable.equals(data.get(variable.name)) else None
    return variable if isinstance(variable, str) else None


@check_keywords
def glm_many(
    formula: str,
    samples: FrameLike,
    Y: MatrixLike,
    *,
    family: FamilyName | Family,
    link: LinkName | Link | None = None,
    weights: ColumnLike | MatrixLike | None = None,
    frequencies: ColumnLike | None = None,
    offset: ColumnLike | MatrixLike | None = None,
    exposure: ColumnLike | MatrixLike | None = None,
    dispersion_formula: str | None = None,
    cox_reid: bool = False,
    dtype: FloatDType = "float64",
) -> Fits:
    """Fit one model to each column of `Y`, all with the same design.

    Parameters
    ----------
    formula : str
        A formula without a response, such as `"~ batch + treated"`.
    samples : DataFrame, polars frame, Arrow table or dict
        The variables of `formula`.
    Y : DataFrame, array_like or sparse array
        The responses, with a row for each row of `samples` and a column for each model. Memory-mapped and JAX arrays
        are accepted. Pandas rows pair by label. A missing value drops its row from that model only.
    family : str or Family
        The response distribution, as for `glm`. `NegativeBinomial(theta=values)` gives a theta for each model, and a
        Series of them is matched by column label.
    link : str or Link, optional
        The link function. By default it is the family's.
    weights : str or array_like, optional
        Prior weights, or binomial trials: a column name, a value for each row, or a matrix of the shape of `Y`.
    frequencies : str or array_like, optional
        The number of observations that each row represents.
    offset : str or array_like, optional
        A term of the linear predictor with coefficient 1, in the same forms as `weights`.
    exposure : str or array_like, optional
        A quantity whose logarithm is added to the offset, in the same forms as `weights`.
    dispersion_formula : str, optional
        A formula for the family's dispersion parameter, as for `glm`.
    cox_reid : bool, default False
        Whether to estimate the negative binomial's theta by the Cox-Reid adjusted profile likelihood.
    dtype : {"float64", "float32"}, default "float64"
        The working precision. `"float32"` is faster on accelerators, and less accurate.

    Returns
    -------
    Fits
        The models, keyed by the column labels of `Y`, or by position if it has none.

    Raises
    ------
    FormulaError
        If `formula` is invalid or has a response.
    DataError
        If `Y` is not a numeric matrix whose rows match `samples`, or a matrix option or theta does not match `Y`.
    ValueError
        If an option is unknown, or `cox_reid` is set and theta is not estimated.

    Warns
    -----
    BatchWarning
        Once, if the status of any model is not `"ok"`. The other models are unaffected.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fits = jg.glm_many("~ dose", {"dose": [0, 0, 1, 1]}, [[1, 5], [3, 7], [4, 2], [4, 4]], family="poisson")
    >>> fits.coef["dose"].round(3).tolist()
    [0.693, -0.693]
    """
    family = as_family(family, link, dispersion_formula is not None)
    options = {"weights": weights, "offset": offset, "exposure": exposure}
    matrix_options = {name: value for name, value in options.items() if _has_several_columns(value)}
    row_options = {name: value for name, value in options.items() if name not in matrix_options}
    observations = read_formula(
        formula,
        samples,
        weights=row_options.get("weights"),
        frequencies=frequencies,
        offset=row_options.get("offset"),
        exposure=row_options.get("exposure"),
        needs_response=False,
        parts=list(family.predictor_links),
        last_formula=dispersion_formula,
    )
    observations = replace(observations, has_exposure=exposure is not None)
    placeholder_y = np.zeros(len(observations.row_indices))
    template = replace(build_model(observations, family, placeholder_y), float32=is_float32(dtype))
    option_matrices = {name: ColumnReader(value, name, observations) for name, value in matrix_options.items()}
    return _fit_collection(ResponseCollection(template, ColumnReader(Y, "Y", observations), option_matrices), cox_reid)


@check_keywords
def glm_by(
    formula: str,
    data: FrameLike,
    *,
    by: GroupingLike,
    family: FamilyName | Family,
    link: LinkName | Link | None = None,
    weights: ColumnLike | None = None,
    frequencies: ColumnLike | None = None,
    offset: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
    dispersion_formula: str | None = None,
    cox_reid: bool = False,
    dtype: FloatDType = "float64",
) -> Fits:
    """Fit one model to each group of rows.

    Factor levels, and bases such as `poly()`, come from all the rows, so a coefficient has the same meaning in every
    group. It is NaN in a group that cannot estimate it.

    Parameters
    ----------
    formula : str
        A formula such as `"y ~ x + g"`. A `.` excludes the columns of `by`.
    data : DataFrame, polars frame, Arrow table or dict
        The variables of `formula`.
    by : str, array_like or list
        A column name, a label for each row, or a list of these, as for `pandas.DataFrame.groupby`.
    family : str or Family
        The response distribution, as for `glm`. `NegativeBinomial(theta=values)` gives a theta for each group, and a
        Series of them is matched by key.
    link : str or Link, optional
        The link function. By default it is the family's.
    weights : str or array_like, optional
        Prior weights, or binomial trials: a column name, or a value for each row.
    frequencies : str or array_like, optional
        The number of observations that each row represents.
    offset : str or array_like, optional
        A term of the linear predictor with coefficient 1.
    exposure : str or array_like, optional
        A quantity whose logarithm is added to the offset.
    dispersion_formula : str, optional
        A formula for the family's dispersion parameter, as for `glm`.
    cox_reid : bool, default False
        Whether to estimate the negative binomial's theta by the Cox-Reid adjusted profile likelihood.
    dtype : {"float64", "float32"}, default "float64"
        The working precision. `"float32"` is faster on accelerators, and less accurate.

    Returns
    -------
    Fits
        The models, keyed by group in sorted order. With several variables in `by`, each key is a tuple.

    Raises
    ------
    FormulaError
        If `formula` is invalid.
    DataError
        If a response in any group is invalid for the family, or `by` is missing in every row.
    ValueError
        If an option is unknown, `by` is empty or repeats a name, or `cox_reid` is set and theta is not estimated.

    Warns
    -----
    BatchWarning
        Once, if the status of any model is not `"ok"`. The other models are unaffected.
    DataWarning
        If `by` is missing in some rows, which no model uses.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fits = jg.glm_by("Days ~ Sex", jg.datasets.load("quine"), by="Eth", family="poisson")
    >>> fits.coef["SexM"].round(3).to_dict()
    {'A': 0.033, 'N': 0.379}
    """
    family = as_family(family, link, dispersion_formula is not None)
    variables = split_grouping_variables(by, len(Table(data)))
    observations = read_formula(
        formula,
        data,
        weights=weights,
        frequencies=frequencies,
        offset=offset,
        exposure=exposure,
        parts=list(family.predictor_links),
        last_formula=dispersion_formula,
        not_in_dot={_find_column_name(data, variable) for variable in variables},
    )
    template = replace(specify_model(observations, family), float32=is_float32(dtype))
    return _fit_collection(GroupCollection(template, variables), cox_reid)


@check_keywords
def glm_scan(
    formula: str,
    data: FrameLike,
    G: MatrixLike,
    *,
    family: FamilyName | Family,
    test: ScanTest = "score",
    link: LinkName | Link | None = None,
    weights: ColumnLike | None = None,
    frequencies: ColumnLike | None = None,
    offset: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
    dtype: FloatDType = "float64",
) -> Scan:
    """Test each column of `G` as an addition to the terms of `formula`.

    Parameters
    ----------
    formula : str
        The null model, such as `"ill ~ age + sex"`.
    data : DataFrame, polars frame, Arrow table or dict
        The variables of `formula`.
    G : DataFrame, array_like or sparse array
        The columns to test, with a row for each row of `data`, in the forms of `Y` in `glm_many`. A missing value is
        replaced by the mean of its column, so that every test uses the same rows.
    family : str or Family
        The response distribution. It must be a GLM family, so not NB1 or a two-part model.
    test : {"score", "wald", "lr"}, default "score"
        The score test needs only the null fit, whose theta and dispersion it holds fixed. The Wald and
        likelihood-ratio tests refit the model for each column, theta included, and also give `coef` and `se`.
    link : str or Link, optional
        The link function. By default it is the family's.
    weights : str or array_like, optional
        Prior weights, or binomial trials: a column name, or a value for each row.
    frequencies : str or array_like, optional
        The number of observations that each row represents.
    offset : str or array_like, optional
        A term of the linear predictor with coefficient 1.
    exposure : str or array_like, optional
        A quantity whose logarithm is added to the offset.
    dtype : {"float64", "float32"}, default "float64"
        The working precision. With `"float32"`, a column that would lose precision is projected in float64.

    Returns
    -------
    Scan
        The tests, indexed by the column labels of `G`, or by position if it has none.

    Raises
    ------
    FormulaError
        If `formula` is invalid.
    DataError
        If `G` is not a numeric matrix whose rows match `data`, or a response is invalid for the family.
    ValueError
        If an option is unknown, `family` is not a GLM family, or the null model does not converge.

    Warns
    -----
    BatchWarning
        Once, if the status of any column is not `"ok"`. The other columns are unaffected.

    Examples
    --------
    >>> import jaxglm as jg
    >>> data = jg.datasets.load("quine")
    >>> G = {"slow": data["Lrn"] == "SL", "male": data["Sex"] == "M"}
    >>> jg.glm_scan("Days ~ Eth", data, G, family="poisson").statistic.round(2).to_dict()
    {'slow': 6.14, 'male': 16.96}
    """
    check_choice("test", test, TEST_TITLES)
    family = as_family(family, link)
    if not family.has_expected_information:
        raise ValueError(f"glm_scan requires a GLM family, which has an expected information, got family={family!r}.")
    observations = read_formula(
        formula, data, weights=weights, frequencies=frequencies, offset=offset, exposure=exposure
    )
    columns = ColumnReader(G, "G", observations)
    null = fit_model(replace(specify_model(observations, family), float32=is_float32(dtype)))
    if not null.converged:
        raise ValueError(f"The null model {formula!r} did not converge, so the columns of G cannot be tested.")
    scan = run_scan(null, columns, test)
    warn_failed_models(scan.status, "columns", _WARNING_ADVICE)
    return scan
