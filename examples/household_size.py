"""Household size in the Philippines, by the age of the head of the household.

The data are the file fHH1.csv, published in the GitHub repository proback/BeyondMLR (Roback and Legler,
Beyond Multiple Linear Regression; CC BY-NC-SA 4.0). They are not distributed with jaxglm.
"""

import argparse
from pathlib import Path

import pandas as pd

import jaxglm as jg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", type=Path, help="the path of fHH1.csv")
parser.add_argument("--plots", type=Path, metavar="DIRECTORY", help="output directory for plots (requires matplotlib)")
arguments = parser.parse_args()

households = pd.read_csv(arguments.csv)
formula = "total ~ location + age + numLT5 + roof"
by_age = jg.glm("total ~ age", households, family="poisson")
full = jg.glm(formula, households, family="poisson")
for fit in (by_age, full):
    print(fit.summary())
    print("\nRate ratios with 95% profile intervals")
    ratios = fit.tidy(exponentiate=True, method="profile")
    print(ratios[["estimate", "lower", "upper"]].round(4).to_string(), end="\n\n")

binned = jg.mean_variance(households["total"], by=households["age"], bins=15)
print(binned)
resampled = jg.bootstrap_mean_variance(households["total"], 1000, seed=0)
fraction = resampled.table.eval("variance > mean").mean()
print(f"\nThe variance exceeds the mean in {fraction:.0%} of 1,000 resamples.\n")

negative_binomial = jg.glm(formula, households, family="negative_binomial")
print(negative_binomial.summary(), end="\n\n")
print(jg.compare(by_age, full, negative_binomial, names=["age only", "full", "full, negative binomial"]).round(1))

if output_directory := arguments.plots:
    output_directory.mkdir(parents=True, exist_ok=True)
    binned.plot().savefig(output_directory / "households_by_age.png")
    resampled.plot().savefig(output_directory / "households_resampled.png")
