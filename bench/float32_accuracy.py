"""Compare `dtype="float32"` with float64 on the reference cases: `python -m bench.float32_accuracy`."""

import json
from typing import Any

import pandas as pd

import jaxglm as jg
from bench.harness import ROOT

REFERENCE_DIRECTORY = ROOT / "tests/reference"


def compute_errors(case: dict[str, Any]) -> dict[str, float]:
    """Return the maximum errors: in units of standard errors for the coefficients, and relative for the rest."""
    family, data = case["family"], pd.read_csv(REFERENCE_DIRECTORY / "data" / case["data"])
    if case["theta"] or case["power"]:
        family = jg.NegativeBinomial(theta=case["theta"]) if case["theta"] else jg.Tweedie(power=case["power"])
    options = {"family": family, "link": case["link"], "weights": case["weights"]}
    expected, actual = (jg.glm(case["formula"], data, **options, dtype=dtype) for dtype in ("float64", "float32"))
    return {
        "coef / se": ((actual.coef - expected.coef) / expected.se).abs().max(),
        "se": (actual.se / expected.se - 1).abs().max(),
        "deviance": abs(actual.deviance / expected.deviance - 1),
        "theta": abs(actual.theta / expected.theta - 1),
    }


def main() -> None:
    cases = json.loads((REFERENCE_DIRECTORY / "cases.json").read_text())
    cases = [
        case for case in cases if case["model"] == "glm" and (REFERENCE_DIRECTORY / "data" / case["data"]).exists()
    ]
    table = pd.DataFrame({case["id"]: compute_errors(case) for case in cases}).T
    summary = table.agg(["median", "max"])
    print(pd.concat([table, summary]).to_string(float_format="{:.0e}".format, na_rep=""), f"\n\n{len(table)} cases")


if __name__ == "__main__":
    main()
