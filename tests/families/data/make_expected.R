# Writes expected.json from pscl, sandwich and glmmTMB. Run `Rscript make_expected.R` in this folder.
library(sandwich)
library(glmmTMB)

quine <- read.csv("../reference/data/quine.csv")
rows <- seq_len(nrow(quine))
quine <- transform(quine, Days = Days %/% 4, t = 1 + rows %% 3, w = 1 + rows %% 2, class = rows %% 20)

two_part <- function(fitter, dist) {
  fit <- fitter(Days ~ Eth + Age + offset(log(t)) | Eth + offset(t / 4), quine, weights = w, dist = dist, reltol = 1e-15)
  errors <- function(covariance) unname(sqrt(diag(covariance)))
  list(
    coef = unname(coef(fit)), se = errors(vcov(fit)), loglik = as.numeric(logLik(fit)),
    se_hc0 = errors(sandwich(fit)), se_cluster = errors(vcovCL(fit, cluster = quine$class)),
    pearson = unname(residuals(fit, "pearson")[1:5])
  )
}

dispersion <- function(family) {
  fit <- glmmTMB(Days ~ Eth + Age, quine, family = family, dispformula = ~Eth)
  list(
    coef = unname(fit$fit$par), se = unname(sqrt(diag(vcov(fit, full = TRUE)))), loglik = as.numeric(logLik(fit))
  )
}

expected <- list(
  zeroinfl = two_part(pscl::zeroinfl, "poisson"), hurdle = two_part(pscl::hurdle, "poisson"),
  negative_binomial = dispersion(nbinom2), negative_binomial1 = dispersion(nbinom1)
)
jsonlite::write_json(expected, "expected.json", digits = I(10), auto_unbox = TRUE, pretty = TRUE)
