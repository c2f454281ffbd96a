# Writes values.json. Run `Rscript make_values.R` in this directory.
library(MASS)
strict_control <- glm.control(epsilon = 1e-14, maxit = 200)
full <- Days ~ Sex + Age + Eth + Lrn
poisson <- glm(full, poisson, quine, control = strict_control)
quasi <- glm(full, quasipoisson, quine, control = strict_control)
fit_nb <- function(formula) glm.nb(formula, quine, control = glm.control(epsilon = 1e-13, maxit = 200))
compute_loglik <- function(formula) as.numeric(logLik(fit_nb(formula)))
terms <- c("Sex", "Age", "Eth", "Lrn")
contrast <- c("AgeF3 - AgeF2 = 0.1", "SexM + LrnSL = 0.5")
hc3 <- sandwich::vcovHC(poisson, "HC3")

values <- list(
  hc2 = sqrt(diag(sandwich::vcovHC(poisson, "HC2"))),
  clustered_hc1 = sqrt(diag(sandwich::vcovCL(poisson, ~Age, type = "HC1"))),
  hc3_p = lmtest::coeftest(poisson, hc3)[, 4],
  gvif = car::vif(poisson),
  wald_hc3 = unlist(car::linearHypothesis(poisson, contrast, vcov. = hc3)[2, 3:4]),
  wald_f = unlist(car::linearHypothesis(quasi, contrast, test = "F")[2, 3:4]),
  lr_f = unlist(anova(update(quasi, . ~ Eth), quasi, test = "F")[2, 5:6]),
  nb_added = sapply(0:4, function(k) compute_loglik(reformulate(c("1", terms[seq_len(k)]), "Days"))),
  nb_dropped = sapply(1:4, function(k) compute_loglik(reformulate(terms[-k], "Days")))
)
jsonlite::write_json(values, "values.json", digits = 12, pretty = TRUE)
