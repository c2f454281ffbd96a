"""Which measurements predict the width of an iris's sepals? Model choice by cross-validation."""

import jaxglm as jg

iris = jg.datasets.load("iris")
predictors = ["Sepal.Length", "Sepal.Length + Petal.Length", "Sepal.Length + Petal.Length + Petal.Width"]
fits = [jg.glm(f"Sepal.Width ~ {terms}", iris, family="gaussian") for terms in predictors]

for title, cv in [("Leave-one-out", "loo"), ("Three folds, the same for every model", 3)]:
    table = jg.compare(*fits, cv=cv, seed=0, names=predictors)
    print(f"{title}; best first")
    print(table[["mse", "log_score", "log_score_diff", "log_score_diff_se"]].to_string(), end="\n\n")

print("A difference of more than about twice its standard error is unlikely to be sampling error.")
