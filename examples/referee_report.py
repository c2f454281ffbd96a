"""Days absent from school: the tests, intervals and diagnostics that a report on a count model needs."""

import jaxglm as jg

quine = jg.datasets.load("quine")
formula = "Days ~ Sex + Age + Eth + Lrn"
families = ("poisson", "quasipoisson", "negative_binomial")
poisson, quasi, nb = (jg.glm(formula, quine, family=family) for family in families)
print(poisson.dispersion_test(), jg.lr_test(poisson, nb), nb.zero_test(), sep="\n\n", end="\n\n")
print(jg.table(poisson, quasi, nb, exponentiate=True).to_string(), end="\n\n")
print(nb.drop1(), nb.confint(), nb.confint_theta(), nb.vif(), nb.cooks.nlargest(3), sep="\n\n", end="\n\n")
print(nb.marginal_effects(type="HC3").round(3), end="\n\n")
print(nb.predict({"Sex": ["F"], "Age": ["F2"], "Eth": ["A"], "Lrn": ["SL"]}, interval="prediction"))
nb.plot().savefig("diagnostics.png")
nb.rootogram().savefig("rootogram.png")
nb.plot_coefficients().savefig("rate_ratios.png")
nb.mean_variance(poisson, quasi, bins=8).plot().savefig("mean_variance.png")
