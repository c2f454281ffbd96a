"""The summary of a fit, and tables of coefficients."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf, isfinite

import numpy as np
import pandas as pd

from jaxglm.errors import NoCovarianceError, format_list
from jaxglm.families import Family, Poisson
from jaxglm.families.compound import ZeroModified
from jaxglm.inference import dispersion
from jaxglm.inference.covariance import Covariance
from jaxglm.inference.diagnostics import compute_residual_quartiles, get_default_residual_type
from jaxglm.inference.estimability import describe_confounding, list_terms
from jaxglm.model import Estimate, Model
from jaxglm.model.fit_warnings import collect_warnings
from jaxglm.model.specification import WEIGHTS_UNSUPPORTED_REASON
from jaxglm.report.text import (
    Report,
    Table,
    format_number,
    format_p_value,
    format_stars,
    select_number_format,
    wrap_paragraph,
)

_MAX_BRIEF_ROWS = 50
_SIGNIFICANCE_LEGEND = "Signif. codes:  0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1 ' ' 1"


def format_family(family: Family) -> str:
    """Format the name of `family` with its specified parameters, and its link unless that is the default."""
    arguments = [f"{name}={value:g}" for name, value in family.get_arguments().items() if value is not None]
    if family.link != family.default_link:
        arguments.append(f"link={family.link.name}")
    return f"{family.name}({', '.join(arguments)})" if arguments else family.name


def build_fit_labels(estimates: Sequence[Estimate], names: Sequence[str] | None) -> list[str]:
    """Return a unique label for each of `estimates`: `names` if given, or else its family, formula or both."""
    if names is not None:
        if isinstance(names, str) or len(set(names)) != len(estimates) or len(names) != len(estimates):
            raise ValueError(f"names must hold a different name for each of the {len(estimates)} fits, got {names!r}.")
        return list(names)
    families = [format_family(estimate.model.family) for estimate in estimates]
    formulas = [estimate.model.observations.formula or "arrays" for estimate in estimates]
    full_labels = [f"{family}: {formula}" for family, formula in zip(families, formulas, strict=True)]
    labels = families if len(set(formulas)) == 1 else formulas if len(set(families)) == 1 else full_labels
    if len(set(labels)) == len(labels):
        return labels
    return [f"{number}. {label}" for number, label in enumerate(full_labels, 1)]


def describe_success(model: Model) -> str:
    """Return a newline and a line that names the success level of a binary response, or "" for other responses."""
    response = model.observations.response
    if not model.family.is_binomial:
        return ""
    if response is None:  # a matrix of responses
        return "\nSuccess: 1 (True)"
    if response.levels is not None:
        return f"\nSuccess: {response.name} = {response.levels[-1]!r} (failure: {response.levels[0]!r})"
    is_binary = response.values.ndim == 1 and ((response.values == 0) | (response.values == 1)).all()
    return f"\nSuccess: {response.name} = 1 (True)" if is_binary else ""


def _format_heading(estimate: Estimate) -> str:
    """Format the formula, family, links and observation counts of `estimate`."""
    model, family = estimate.model, estimate.model.family
    label = format_family(family.replace(link=family.default_link))
    exclusions = [f"{count:,} dropped for {reason}" for reason, count in model.observations.dropped_counts.items()]
    if zero_weight_count := int(model.frequencies.sum()) - model.nobs:
        exclusions.append(f"{zero_weight_count:,} of weight zero")
    link_names = [link.name for link in family.predictor_links.values()]
    links = " and ".join(link_names) + (" links" if len(link_names) > 1 else " link")
    return (
        (f"Formula: {model.observations.formula}\n" if model.observations.formula else "")
        + f"Family: {label}, {links}{describe_success(model)}\nObservations: {model.nobs:,}"
        + (f" ({', '.join(exclusions)})" if exclusions else "")
    )


def _build_coefficient_table(covariance: Covariance, has_errors: bool = True, max_rows: int | None = None) -> Table:
    """Format the first `max_rows` coefficients, with NA for the standard errors and tests unless `has_errors`."""
    statistic_name, coef = "z" if covariance.df == inf else "t", covariance.estimate.coef[:max_rows].tolist()
    if has_errors:
        se, *tests = (
            values[:max_rows].tolist() for values in (covariance.se, covariance.statistic, covariance.p_value)
        )
    else:
        se, *tests = [[np.nan] * len(coef)] * 3
    format_spec = select_number_format([*se, max(filter(isfinite, map(abs, coef)), default=0)])
    rows = zip(covariance.estimate.model.observations.design.names, coef, se, *tests, strict=False)
    return [
        ["", "Estimate", "Std. Error", f"{statistic_name} value", f"Pr(>|{statistic_name}|)", ""],
        *(
            [
                name,
                format_number(value, format_spec),
                format_number(error, format_spec),
                format_number(statistic, ".3f"),
                format_p_value(p_value),
                f"{format_stars(p_value):<3}",
            ]
            for name, value, error, statistic, p_value in rows
        ),
    ]


def build_brief_report(covariance: Covariance) -> Report:
    """Build the `repr` of a fit: its heading, at most `_MAX_BRIEF_ROWS` coefficients, and its warnings."""
    estimate = covariance.estimate
    notes = [*map(wrap_paragraph, _describe_nesting(covariance))]
    notes += [wrap_paragraph(warning.message) for warning in collect_warnings(estimate)]
    if len(estimate.coef) > _MAX_BRIEF_ROWS:
        notes.insert(0, f"({len(estimate.coef) - _MAX_BRIEF_ROWS:,} more in .coef)")
    table = _build_coefficient_table(covariance, estimate.solution.output.covariance is not None, _MAX_BRIEF_ROWS)
    return Report.from_blocks(_format_heading(estimate) + "\n", table, *notes)


def build_summary(covariance: Covariance) -> Report:
    """Build the equivalent of R's `summary.glm`, followed by notes on aliasing, convergence and overdispersion."""
    estimate = covariance.estimate
    quantiles = compute_residual_quartiles(estimate).tolist()
    format_spec = select_number_format([max(map(abs, quantiles))], digits=5)
    try:
        table, notes = _build_coefficient_table(covariance), []
    except NoCovarianceError as error:
        table, notes = _build_coefficient_table(covariance, has_errors=False), [str(error)]
    notes += _generate_notes(covariance)
    return Report.from_blocks(
        _format_heading(estimate) + f"\n\n{get_default_residual_type(estimate).capitalize()} residuals:",
        [
            ["", "Min", "1Q", "Median", "3Q", "Max"],
            ["", *(f" {format_number(value, format_spec)}" for value in quantiles)],
        ],
        "\nCoefficients" + (f", with {covariance.description}:" if covariance.description else ":"),
        table,
        "\n".join(["---", _SIGNIFICANCE_LEGEND, "", *_generate_statistic_lines(estimate), *map(wrap_paragraph, notes)]),
    )


def _format_statistic(value: float) -> str:
    """Format a deviance, log-likelihood or information criterion with at least five significant digits."""
    return format_number(value, ".2f" if 100 <= abs(value) < 1e10 else ".5g")


def _generate_statistic_lines(estimate: Estimate) -> Iterator[str]:
    """Yield the lines below the coefficients: shape, dispersion, deviances, criteria and iteration count."""
    family = estimate.family
    if family.variance_formula:
        yield f"Variance: {family.variance_formula}"
    if name := family.shape_name:
        value, error = estimate.compute_shape_and_se(name)
        qualifier = f"Std. Error {format_number(error, '#.4g')}" if estimate.model.family.estimates_shape else "fixed"
        yield f"{name.capitalize()}: {format_number(value)} ({qualifier})"
    df = estimate.df_residual
    if family.has_saturated_model:
        qualifier = "Pearson" if family.estimates_dispersion else "fixed"
        yield f"Dispersion: {format_number(estimate.dispersion, '.7g')} ({qualifier})"
        yield f"Null deviance: {_format_statistic(estimate.null_deviance)} on {estimate.df_null} degrees of freedom"
        yield f"Residual deviance: {_format_statistic(estimate.deviance)} on {df} degrees of freedom"
        if family.is_count and df:
            yield f"Pearson/df: {estimate.pearson_chi2 / df:#.5g}, deviance/df: {estimate.deviance / df:#.5g}"
    elif df > 0 and family.has_variance:
        yield f"Pearson/df: {format_number(estimate.pearson_chi2 / df, '#.5g')} on {df} degrees of freedom"
    yield (
        f"AIC: {_format_statistic(estimate.aic)}, BIC: {_format_statistic(estimate.bic)}, "
        f"log-likelihood: {_format_statistic(estimate.loglik)}"
    )
    yield f"Iterations: {estimate.n_iter}"


def _describe_nesting(covariance: Covariance) -> Iterator[str]:
    """Yield a note if some coefficients have no test because they are confounded with a nested term."""
    if covariance.is_absorbed.any():
        terms = list_terms(covariance.estimate.model.observations.design, covariance.is_absorbed)
        yield f"No test for {terms}: confounded with a nested term. Remove that term, and pass it as cluster=."


def _generate_notes(covariance: Covariance) -> Iterator[str]:
    """Yield the notes at the end of a summary."""
    estimate = covariance.estimate
    if estimate.basis.aliased.any():
        names = np.array(estimate.model.observations.design.names)[estimate.basis.aliased]
        yield (
            f"Aliased, so not estimated: {format_list(names, max_items=20)}. "
            "Each is zero, or a linear combination of earlier columns."
        )
        if covariance.aliasing.confounded.any():
            yield (
                f"{describe_confounding(estimate.model.observations.design, covariance.aliasing)} "
                "Any estimates shown for these assume that the aliased coefficients are zero."
            )
    yield from _describe_nesting(covariance)
    if degenerate_names := covariance.degenerate_names:
        yield covariance.describe_degeneracy(degenerate_names)
    yield from (warning.message for warning in collect_warnings(estimate))
    if estimate.shape == 0:
        condition = "Theta is infinite" if estimate.family.shape_name == "theta" else "Phi is zero"
        prefix = estimate.family.kind + " " if isinstance(estimate.family, ZeroModified) else ""
        yield f"{condition}: the counts vary no more than Poisson's do, and this fit is the {prefix}Poisson fit."
    if type(estimate.family) is not Poisson:
        return
    if reason := dispersion.get_unsupported_reason(estimate):
        if reason == WEIGHTS_UNSUPPORTED_REASON:  # the other reasons are evident from the summary
            yield f"Overdispersion was not checked: {reason}"
    elif (test := dispersion.run_dispersion_test(estimate, "farrington")).p_value < 0.05:
        p_value = format_p_value(test.p_value)
        consequence = (
            "The robust standard errors allow for that, but AIC, likelihood-ratio tests and probabilities do not."
            if covariance.is_robust
            else "Poisson's standard errors and p-values are therefore too small."
        )
        yield (
            f"The counts are overdispersed (Farrington's statistic {test.statistic:.1f} on {test.df} degrees of "
            f"freedom, p {p_value if '<' in p_value else '= ' + p_value}). {consequence} "
            "Fit family='negative_binomial' or family='quasipoisson' instead."
        )


def build_tidy_frame(covariance: Covariance, limits: np.ndarray, exponentiate: bool) -> pd.DataFrame:
    """Return a row for each coefficient with its `limits`. As in R's broom, `exponentiate` does not change `se`."""
    with np.errstate(over="ignore"):
        values = np.column_stack([covariance.estimate.coef, limits])
        estimate, lower, upper = (np.exp(values) if exponentiate else values).T
    tests = {"se": covariance.se, "statistic": covariance.statistic, "p_value": covariance.p_value}
    index = pd.Index(covariance.estimate.model.observations.design.names, name="term")
    return pd.DataFrame({"estimate": estimate, **tests, "lower": lower, "upper": upper}, index)


def _format_coefficient(row: Mapping[str, float], has_interval: bool) -> str:
    """Format a `row` of `build_tidy_frame` as its estimate, significance code, and interval or standard error."""
    estimate, se, lower, upper = (
        format_number(value, ".0f" if 99.95 <= abs(value) < 1e7 else "#.3g")
        for value in (row["estimate"], row["se"], row["lower"], row["upper"])
    )
    if np.isnan(row["se"]):
        return estimate
    return estimate + format_stars(row["p_value"]) + (f" [{lower}, {upper}]" if has_interval else f" ({se})")


def build_comparison_table(
    covariances: Sequence[Covariance], labels: Sequence[str], exponentiate: bool
) -> pd.DataFrame:
    """Return a column of strings for each fit: its coefficients, then its model-level statistics."""
    coefficient_columns, statistic_columns = [], []
    for covariance in covariances:
        estimate, table = (
            covariance.estimate,
            build_tidy_frame(covariance, covariance.compute_wald_limits(0.95), exponentiate),
        )
        entries = [_format_coefficient(row, exponentiate) for row in table.to_dict("records")]
        coefficient_columns.append(pd.Series(entries, table.index))
        statistics = {
            "Theta": estimate.theta,
            "Phi": estimate.phi,
            "Dispersion": estimate.dispersion if estimate.family.estimates_dispersion else np.nan,
            "Log-likelihood": estimate.loglik,
            "AIC": estimate.aic,
            "BIC": estimate.bic,
        }
        formatted = {name: "" if np.isnan(value) else _format_statistic(value) for name, value in statistics.items()}
        statistic_columns.append(pd.Series({"Observations": f"{estimate.model.nobs:,}", **formatted}))
    coefficient_rows = pd.concat(coefficient_columns, axis=1, keys=labels, sort=False).fillna("")
    statistic_rows = pd.concat(statistic_columns, axis=1, keys=labels, sort=False)
    return pd.concat([coefficient_rows, statistic_rows[(statistic_rows != "").any(axis=1)]])
