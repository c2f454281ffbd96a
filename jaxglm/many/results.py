"""The result of fitting a collection of models."""

from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Literal, override

import numpy as np
import pandas as pd

from jaxglm.errors import check_choice, check_keywords, format_list
from jaxglm.fit import Fit
from jaxglm.inference.covariance import compute_critical_value, compute_two_sided_p_value
from jaxglm.inference.estimability import Aliasing, describe_confounding, find_aliasing
from jaxglm.inference.wald import Hypothesis
from jaxglm.many.hypothesis_tests import (
    build_coordinate_contrasts,
    compute_null_basis,
    run_deviance_tests,
    run_wald_tests,
)
from jaxglm.many.member_fit import fit_member
from jaxglm.many.multiple_testing import build_test_table
from jaxglm.model import Estimates
from jaxglm.model.collection.base import BatchFitOptions, ModelCollection
from jaxglm.model.dispersion import get_reported_dispersions
from jaxglm.report import batch_plots
from jaxglm.report.figure_types import Axes, Figure
from jaxglm.report.status import format_status_counts
from jaxglm.report.summary import describe_success
from jaxglm.report.text import Report, Reportable, Table, build_frame_table, wrap_paragraph
from jaxglm.spellings import suggest_names

type DevianceTest = Literal["ql", "lr"]

_MAX_SUGGESTION_CANDIDATES = 1000  # keys that are compared with a misspelt one
_MAX_PRINTED_MODELS, _MAX_PRINTED_TERMS = 10, 8


class Fits(Reportable):
    """The result of `glm_many` or `glm_by`: fitted models with the same terms.

    Each model has a key: its column label in `Y`, or its group. Each property is a new Series or frame with a row for
    each key, which is NaN for a model that could not be fitted. `len`, `in` and iteration apply to the keys, and
    `fits[key]` refits one model as a full `Fit`.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fits = jg.glm_by("Days ~ Sex", jg.datasets.load("quine"), by="Eth", family="poisson")
    >>> fits.status.to_dict()
    {'A': 'ok', 'N': 'ok'}
    >>> fits["N"].coef.round(3).to_dict()
    {'(Intercept)': 2.31, 'SexM': 0.379}
    """

    def __init__(self, collection: ModelCollection, cox_reid: bool) -> None:
        self._collection, self._is_cox_reid = collection, cox_reid
        self._estimates = collection.fit(BatchFitOptions(cox_reid=cox_reid))
        self._statuses = collection.compute_statuses(self._estimates)

    def _copy_keys(self) -> pd.Index:
        """Return a new Index of the keys, so that renaming the index of one result affects no other."""
        return self._collection.keys.copy()

    def _build_series(self, values: np.ndarray | float, name: str) -> pd.Series:
        return pd.Series(self._estimates.mask_unconverged(values), self._copy_keys(), name=name)

    def _build_frame(self, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, self._copy_keys(), self._collection.template.observations.design.names, copy=True)

    @cached_property
    def _aliasing(self) -> Aliasing:
        return find_aliasing(self._collection.basis)

    @property
    def _estimable_se(self) -> np.ndarray:
        """The standard errors for tests and intervals: NaN for a coefficient confounded with an aliased column."""
        return np.where(self._aliasing.confounded, np.nan, self._estimates.se)

    @property
    def coef(self) -> pd.DataFrame:
        """The coefficients, models by terms: NaN where a model cannot estimate one, and infinite under separation."""
        return self._build_frame(self._estimates.coef)

    @property
    def se(self) -> pd.DataFrame:
        """The model-based standard errors of `coef`."""
        return self._build_frame(self._estimates.se)

    @property
    def statistic(self) -> pd.DataFrame:
        """The Wald statistics `coef / se`: NaN for a coefficient that is confounded with an aliased column."""
        return self.coef / self._build_frame(self._estimable_se)

    @property
    def p_value(self) -> pd.DataFrame:
        """The two-sided Wald p-values. With theta estimated from few rows they are too small: use `test`."""
        return self._build_frame(
            compute_two_sided_p_value(self.statistic.to_numpy(), self._estimates.reference_df[:, None])
        )

    @property
    def theta(self) -> pd.Series:
        """The negative binomial's theta, estimated or given. It is NaN for a family without one."""
        return self._build_series(self._estimates.get_shapes("theta"), "theta")

    @property
    def phi(self) -> pd.Series:
        """NB1's phi, estimated or given. It is NaN for a family without one."""
        return self._build_series(self._estimates.get_shapes("phi"), "phi")

    @property
    def dispersion(self) -> pd.Series:
        """The dispersions: Pearson's estimate if the family has one, a `Density`'s parameter, or otherwise 1."""
        template, estimates = self._collection.template, self._estimates
        dispersions = get_reported_dispersions(template, estimates.coef, estimates.dispersions)
        return self._build_series(dispersions, "dispersion")

    @property
    def deviance(self) -> pd.Series:
        """The residual deviances."""
        return self._build_series(self._estimates.deviances, "deviance")

    @property
    def nobs(self) -> pd.Series:
        """The number of observations of each model."""
        return pd.Series(self._collection.nobs.astype(int), self._copy_keys(), name="nobs")

    @property
    def df_residual(self) -> pd.Series:
        """The residual degrees of freedom of each model, as `glm` reports them."""
        return self._build_series(self._estimates.df_residual, "df_residual")

    @cached_property
    def _log_likelihoods(self) -> np.ndarray:
        return self._collection.evaluate_log_likelihoods(self._estimates)

    @property
    def loglik(self) -> pd.Series:
        """The log-likelihoods, as `glm` reports them. The first access reads the responses again."""
        return self._build_series(self._log_likelihoods, "loglik")

    @property
    def status(self) -> pd.Series:
        """The status of each model: `"ok"`, or a name such as `"separation"`. docs/many-models.md lists them."""
        return pd.Series(self._statuses, self._copy_keys(), name="status", copy=True)

    @check_keywords
    def tidy(self, *, exponentiate: bool = False, level: float = 0.95) -> pd.DataFrame:
        """Return the coefficients of all the models in long form, with Wald intervals.

        Parameters
        ----------
        exponentiate : bool, default False
            Whether to exponentiate `estimate`, `lower` and `upper`, which gives rate or odds ratios.
        level : float, default 0.95
            The confidence level of the intervals.

        Returns
        -------
        pandas.DataFrame
            A row for each model and term. The columns are the key, then `term`, `estimate`, `se`, `statistic`,
            `p_value`, `lower`, `upper` and `status`. An unnamed key is called `model`, and one with the name of another
            column gets the suffix `_key`.

        Raises
        ------
        ValueError
            If `level` is not between 0 and 1.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fits = jg.glm_by("Days ~ Sex", jg.datasets.load("quine"), by="Eth", family="poisson")
        >>> fits.tidy(exponentiate=True).query("term == 'SexM'")[["Eth", "estimate"]].round(2)
          Eth  estimate
        1   A      1.03
        3   N      1.46
        """
        keys, terms = self._collection.keys, self._collection.template.observations.design.names
        margin = compute_critical_value(level, self._estimates.reference_df[:, None]) * self._estimable_se
        estimate, lower, upper = (self._estimates.coef + shift for shift in (0, -margin, margin))
        if exponentiate:
            with np.errstate(over="ignore"):
                estimate, lower, upper = np.exp(estimate), np.exp(lower), np.exp(upper)
        columns = {
            "term": np.tile(terms, len(keys)),
            "estimate": estimate,
            "se": self._estimates.se,
            "statistic": self.statistic,
            "p_value": self.p_value,
            "lower": lower,
            "upper": upper,
            "status": self._statuses.repeat(len(terms)),
        }
        key_names = ["model" if name is None else f"{name}_key" if name in columns else name for name in keys.names]
        table = keys.repeat(len(terms)).set_names(key_names).to_frame(index=False)
        return table.assign(**{name: np.ravel(values) for name, values in columns.items()})

    @cached_property
    def _cox_reid_estimates(self) -> Estimates:
        return self._estimates if self._is_cox_reid else self._collection.fit(BatchFitOptions(cox_reid=True))

    @cached_property
    def _maximum_likelihood_estimates(self) -> Estimates:
        return self._collection.fit(BatchFitOptions()) if self._is_cox_reid else self._estimates

    @check_keywords
    def test(
        self, reduced: str | None = None, *, contrast: Hypothesis | None = None, method: DevianceTest | None = None
    ) -> pd.DataFrame:
        """Test every model against a null model, by the difference in deviance.

        Parameters
        ----------
        reduced : str, optional
            The formula of the null model, such as `"~ batch"`. It keeps the offsets, and the dispersion formula unless
            it gives one after a `|`.
        contrast : str, list of str, dict, DataFrame or array_like, optional
            The terms, coefficients or linear contrasts that are zero in the null model, as for `Fit.wald_test`.
        method : {"ql", "lr"}, optional
            `"lr"` is the likelihood-ratio test, or the F test if the family estimates a dispersion. `"ql"` fixes each
            model's theta at its Cox-Reid estimate, and refers the difference in deviance to F. It suits small samples,
            and is the default for the negative binomial with theta estimated. Other families have only `"lr"`.

        Returns
        -------
        pandas.DataFrame
            A row for each model, with `df`, `df_residual` for an F test, `statistic`, `p_value`, `p_adjusted` and
            `status`. `p_adjusted` is the Benjamini-Hochberg adjustment over the models that have a test.

        Raises
        ------
        ValueError
            Unless exactly one of `reduced` and `contrast` is given, if `reduced` is not strictly nested in the fitted
            formula, if `contrast` is not estimable, or if `method` does not apply to the family.
        DataError
            If a large `Y`, which is not copied, has been modified since the fit.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fits = jg.glm_by("Days ~ Sex", jg.datasets.load("quine"), by="Eth", family="poisson")
        >>> (fits.test("~ 1")["p_adjusted"] < 0.05).to_dict()
        {'A': False, 'N': True}
        """
        methods: tuple[DevianceTest, ...] = ("ql", "lr") if self._collection.supports_cox_reid else ("lr",)
        method = method or methods[0]
        check_choice("method", method, methods)
        null_basis = compute_null_basis(self._collection, reduced, contrast)
        full = self._cox_reid_estimates if method == "ql" else self._maximum_likelihood_estimates
        columns = run_deviance_tests(self._collection, full, null_basis, is_quasi=method == "ql")
        return build_test_table(columns, self._collection.keys)

    def wald_test(self, contrast: Hypothesis) -> pd.DataFrame:
        """Test in every model that some terms or contrasts are zero, without refitting.

        Parameters
        ----------
        contrast : str, list of str, dict, DataFrame or array_like
            Names of terms or coefficients, or weights on the coefficients, as for `Fit.wald_test`.

        Returns
        -------
        pandas.DataFrame
            A row for each model, with `df`, `statistic`, `p_value`, `p_adjusted` and `status`, after `estimate` and
            `se` for a single contrast. With theta or phi estimated there is no `p_adjusted`, which would not control
            the false discovery rate: use `test`.

        Raises
        ------
        ValueError
            If `contrast` has an unknown name, is not estimable, or has linearly dependent rows.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fits = jg.glm_by("Days ~ Sex", jg.datasets.load("quine"), by="Eth", family="poisson")
        >>> fits.wald_test("Sex")["estimate"].round(3).to_dict()
        {'A': 0.033, 'N': 0.379}
        """
        columns = run_wald_tests(self._estimates, build_coordinate_contrasts(self._collection, contrast))
        has_p_adjusted = not self._collection.template.family.estimates_shape
        return build_test_table(columns | {"status": self._statuses}, self._collection.keys, has_p_adjusted)

    @check_keywords
    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Plot each model's dispersion against its mean response, on log scales, with a running median.

        The dispersion is 1 / theta for the negative binomial, and otherwise Pearson's statistic over `df_residual`.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that contains the plot.

        Raises
        ------
        ImportError
            If matplotlib is not installed.

        Examples
        --------
        >>> import jaxglm as jg
        >>> fits = jg.glm_by("Days ~ Sex", jg.datasets.load("quine"), by="Eth", family="poisson")
        >>> figure = fits.plot()
        """
        if self._collection.template.family.shape_name == "theta":
            dispersions, label = 1 / self.theta, "1 / theta"
        else:
            df_residual = self.df_residual
            dispersions, label = self._estimates.output.pearson / df_residual.where(df_residual > 0), "Pearson / df"
        return batch_plots.plot_dispersion_trend(self._collection.response_means, dispersions.to_numpy(), label, ax)

    def __len__(self) -> int:
        return len(self._collection.keys)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._collection.keys)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._collection.keys

    def _find_model_index(self, key: Hashable) -> int:
        """Return the position of the only model with `key`, or raise KeyError."""
        keys = self._collection.keys
        if key not in self:
            candidates = map(str, keys[:_MAX_SUGGESTION_CANDIDATES])
            hint = suggest_names(key, candidates) or f" The keys are {format_list(keys)}."
            raise KeyError(f"No model has the key {key!r}.{hint}")
        indices = np.arange(len(self))[keys.get_loc(key)]
        if indices.size != 1:
            raise KeyError(f"{indices.size} models have the key {key!r}. Give a full key, or make the keys unique.")
        return int(indices.item())

    def __getitem__(self, key: Hashable) -> Fit:
        """Refit one model as a full `Fit`, with the reference levels and the NaN coefficients of the batch.

        Parameters
        ----------
        key : hashable
            A column label of `Y`, or a group. With several `by` variables it is a tuple.

        Returns
        -------
        Fit
            The single fit. After `cox_reid=True`, its theta is fixed at the adjusted estimate.

        Raises
        ------
        KeyError
            Unless exactly one model has `key`.
        DataError
            If the model's data are invalid for the family, or a large `Y` has been modified since the fit.
        """
        collection, index = self._collection, self._find_model_index(key)
        family = collection.template.family
        if collection.given_alphas is not None or (self._is_cox_reid and self._estimates.is_converged[index]):
            family = collection.build_family(float(np.nan_to_num(np.asarray(self._estimates.shapes)[index])))
        return fit_member(collection.build_member_model(index, family), collection.basis.aliased)

    @override
    def _build_report(self) -> Report:
        template = self._collection.template
        title = f"{len(self):,} {template.family.name} models of {template.observations.formula}"
        table = pd.concat([self.coef.iloc[:, :_MAX_PRINTED_TERMS], self.status], axis=1)
        heading = f"{title}: {format_status_counts(self.status)}{describe_success(template)}"
        blocks: list[str | Table] = [heading, build_frame_table(table, max_rows=_MAX_PRINTED_MODELS)]
        if self._aliasing.confounded.any():
            confounding = describe_confounding(template.observations.design, self._aliasing)
            blocks.append(wrap_paragraph(f"{confounding} These have no p-values or intervals."))
        return Report.from_blocks(*blocks)
