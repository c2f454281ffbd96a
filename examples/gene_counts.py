"""Which of 5,000 simulated genes respond to a treatment? One negative binomial model for each."""

import numpy as np

import jaxglm as jg

rng = np.random.default_rng(0)
samples = {"batch": ["a", "b"] * 6, "treated": np.repeat([0, 1], 6)}
depth, effect = rng.uniform(0.5, 2, 12), np.where(np.arange(5000) < 500, 1.5, 0)  # the first 500 respond
means = depth[:, None] * np.exp(rng.normal(4, 1, 5000) + np.outer(samples["treated"], effect))
counts = jg.generators.NegativeBinomial(theta=5).sample(means, seed=rng)
fits = jg.glm_many("~ batch + treated", samples, counts, family="negative_binomial", exposure=depth)
significant = fits.test("~ batch").query("p_adjusted < 0.05").index
false_count = (effect[significant] == 0).sum()
print(f"{len(significant)} genes are significant at a false discovery rate of 5%, with {false_count} false positives")
