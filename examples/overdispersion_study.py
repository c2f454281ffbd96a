"""Coverage of 95% intervals and power at 200 rows, when the variance is four times the mean."""

import jaxglm as jg

generator = jg.generators.NegativeBinomial1(phi=3)
methods = ["poisson", "quasipoisson", "negative_binomial1", "sandwich"]
grid = {"n": 200, "x": [0, 0.1, 0.2, 0.3, 0.4]}
result = jg.study("~ x", {"x": [0, 1]}, coef=[2, 0], generators=generator, grid=grid, methods=methods, seed=0)

print(result.table.query("term == 'x'").pivot(index="method", columns="x", values=["coverage", "power"]).round(2))
result.plot("power").savefig("power.png")
