# Writes values.json: edgeR's Cox-Reid dispersions and tests, and statmod's score tests. Run it in this directory.
library(edgeR)
library(statmod)
set.seed(1)
n <- 40
samples <- data.frame(x = round(rnorm(n), 3), g = rep(c("a", "b", "c"), length.out = n))
X <- model.matrix(~ x + g, samples)
Y <- sapply(c(3, 8, 20, 60, 200, 1000), function(mean) rnbinom(n, mu = mean * exp(0.3 * samples$x), size = 3))

maximize_alpha <- function(criterion) {
  exp(optimize(function(log_alpha) criterion(exp(log_alpha)), c(-8, 3), maximum = TRUE, tol = 1e-9)$maximum)
}
profiled <- apply(Y, 2, function(y) maximize_alpha(function(alpha) adjustedProfileLik(alpha, matrix(y, 1), X, offset = 0)))

# The same criterion with the means fixed during each maximisation over alpha, and refitted after it.
cox_reid <- apply(Y, 2, function(y) {
  alpha <- 0.1
  for (round in 1:20) {
    mu <- fitted(glm.fit(X, y, family = MASS::negative.binomial(1 / alpha), control = list(epsilon = 1e-13)))
    alpha <- maximize_alpha(function(alpha) {
      sum(dnbinom(y, 1 / alpha, mu = mu, log = TRUE)) - log(det(crossprod(X, X * mu / (1 + alpha * mu)))) / 2
    })
  }
  alpha
})
fit <- glmFit(t(Y), X, dispersion = cox_reid, offset = 0, prior.count = 0)

G <- matrix(rbinom(n * 5, 2, 0.3), n)
score <- sapply(c("poisson", "quasipoisson"), simplify = FALSE, function(family) {
  glm.scoretest(glm(Y[, 1] ~ x + g, family, samples, control = list(epsilon = 1e-14)), G)
})
values <- list(
  samples = samples, Y = Y, theta = 1 / cox_reid, profiled = profiled, lr = glmLRT(fit, 3:4)$table$LR,
  G = G, score = score
)
jsonlite::write_json(values, "values.json", digits = 12, dataframe = "columns")
