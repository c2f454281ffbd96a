"""Days absent from school for 146 children: three count models, and why Poisson's p-values mislead."""

import argparse
from pathlib import Path

import pandas as pd

import jaxglm as jg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--plots", type=Path, metavar="DIRECTORY", help="output directory for plots (requires matplotlib)")
output_directory = parser.parse_args().plots

quine = jg.datasets.load("quine")
fits = {
    family: jg.glm("Days ~ Sex + Age + Eth + Lrn", quine, family=family)
    for family in ("poisson", "quasipoisson", "negative_binomial")
}
poisson, quasi, negative_binomial = fits.values()
for fit in fits.values():
    print(fit.summary(), end="\n\n")

print("Leave-one-out errors, from 146 exact refits of each model (lower is better)")
comparison = jg.compare(*fits.values(), cv="loo", names=list(fits))
print(comparison[["aic", "mae", "mse", "log_score"]].round(3).to_string(na_rep="-"))
print("The three predict the mean about equally well. The log score also evaluates the predicted distribution.")

print("\nStandard errors, beside those from 2,000 resamples of the children")
standard_errors = pd.DataFrame({name: fit.se for name, fit in fits.items()})
standard_errors["bootstrap"] = poisson.bootstrap(2000, seed=0).se
print(standard_errors.round(3))

print("\nP-values")
print(pd.DataFrame({name: fit.p_value for name, fit in fits.items()}).round(4))
print(
    f"\nPoisson assumes that the variance equals the mean, but here it is {quasi.dispersion:.0f} times the mean.\n"
    f"Its standard errors are therefore {quasi.dispersion**0.5:.1f} times too small, as the bootstrap confirms,\n"
    "and its p-values claim effects of sex and age that the data do not establish."
)

if output_directory:
    output_directory.mkdir(parents=True, exist_ok=True)
    negative_binomial.mean_variance(quasi, bins=10).plot().savefig(output_directory / "absences_variance.png")
    negative_binomial.bootstrap(2000, seed=0).plot().savefig(output_directory / "absences_bootstrap.png")
