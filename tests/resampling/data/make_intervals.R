# Writes intervals.json: boot.ci's 90% intervals for a quasi-Poisson fit. Run it in this directory.
# The resamples are those of a Lehmer generator, which test_bootstrap.py repeats.
library(boot)
data <- MASS::quine
n <- nrow(data)
R <- 250
state <- 1
draws <- replicate(R * n, state <<- (state * 48271) %% 2147483647)
indices <- matrix(draws %% n + 1, R, byrow = TRUE)

# Four quantities, then their variances: two coefficients, a rate ratio and the dispersion.
statistic <- function(data, rows) {
  fit <- glm(Days ~ Eth + Sex, quasipoisson, data[rows, ], control = list(epsilon = 1e-14))
  squares <- residuals(fit, "pearson")^2
  dispersion <- sum(squares) / df.residual(fit)
  b <- coef(fit)
  v <- diag(summary(fit)$cov.unscaled) * dispersion
  c(b[1:2], exp(b[3]), dispersion, v[1:2], exp(2 * b[3]) * v[3], dispersion^2)
}
result <- boot(data, statistic, R)
result$t <- t(apply(indices, 1, statistic, data = data))
jackknife <- sapply(1:n, function(row) statistic(data, -row))

limits <- lapply(1:4, function(j) {
  influence <- (n - 1) * (mean(jackknife[j, ]) - jackknife[j, ])
  ci <- boot.ci(result, 0.9, c("perc", "basic", "bca", "stud"), index = c(j, j + 4), L = influence)
  list(percentile = ci$percent[4:5], basic = ci$basic[4:5], bca = ci$bca[4:5], studentized = ci$student[4:5])
})
jsonlite::write_json(limits, "intervals.json", digits = 12, pretty = TRUE)
