"""Type I error rates of the tests of `glm_many`, with theta estimated: `python -m bench.many_type1_error`."""

import argparse
import warnings
from itertools import product

import numpy as np

import jaxglm as jg
from bench.tables import format_header, format_row

ROW_COUNTS, MEANS, THETAS, SIGNIFICANCE_LEVELS = (6, 12, 50), (0.5, 5, 100), (1, 10), (0.05, 0.001)


def compute_rejection_rates(row_count: int, mean: float, theta: float, response_count: int) -> dict[str, float]:
    """Test two balanced groups with equal means. Missing p-values are excluded, as in `p_adjusted`."""
    Y = jg.generators.NegativeBinomial(theta).sample(np.full((row_count, response_count), mean), seed=0)
    fits = jg.glm_many("~ treated", {"treated": np.arange(row_count) % 2}, Y, family="negative_binomial")
    tests = {"Default": fits.test("~ 1"), "LR": fits.test("~ 1", method="lr"), "Wald": fits.wald_test("treated")}
    return {
        f"{name} {100 * level:g}%": (table["p_value"].dropna() < level).mean()
        for level, (name, table) in product(SIGNIFICANCE_LEVELS, tests.items())
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.many_type1_error", description=__doc__)
    parser.add_argument("--responses", type=int, default=40_000, help="responses per row of the table")
    options = parser.parse_args()
    warnings.simplefilter("ignore", jg.BatchWarning)
    for index, scenario in enumerate(product(ROW_COUNTS, MEANS, THETAS)):
        rates = compute_rejection_rates(*scenario, options.responses)
        if index == 0:
            print(format_header(["n", "Mean", "theta", *rates]))
        print(format_row([*scenario, *(f"{100 * rate:.2f}" for rate in rates.values())]), flush=True)


if __name__ == "__main__":
    main()
