# R's model matrices for the formulas in formulas.txt. Run `Rscript make_matrices.R` in this folder.
library(splines)
invisible(Sys.setlocale("LC_COLLATE", "C"))

set.seed(1)
n <- 24
data <- data.frame(
  y = rpois(n, 3), x = round(rnorm(n), 2), z = round(runif(n, 0.2, 3), 2), k = sample(rep_len(1:5, n)),
  a = sample(rep_len(c("lo", "mid", "hi"), n)), b = sample(rep_len(c("u", "W"), n)), flag = runif(n) < 0.5,
  grade = sample(rep_len(c("low", "mid", "high", "top"), n)), class = rep_len(c("car", "van"), n),
  dose.mg = rpois(n, 9), `my var` = rpois(n, 20), gappy = replace(round(rnorm(n), 1), c(2, 7, 8), NA),
  check.names = FALSE
)
write.csv(data, "data.csv", row.names = FALSE, na = "")
data$grade <- ordered(data$grade, c("low", "mid", "high", "top"))

# Each column is stored as its products with two irregular vectors, which pin it down in little space.
fingerprint <- function(columns) {
  rows <- seq_len(NROW(columns))
  if (!is.null(columns)) crossprod(cbind(sin(rows), sqrt(rows)), columns + 0)
}

describe <- function(text) {
  frame <- model.frame(as.formula(text), data)
  model <- terms(frame)
  matrix <- model.matrix(model, frame)
  case <- list(
    formula = text, names = I(colnames(matrix)), terms = I(attr(model, "term.labels")),
    assign = I(attr(matrix, "assign")), matrix = fingerprint(matrix),
    response = fingerprint(model.response(frame)), offset = fingerprint(model.offset(frame))
  )
  if (grepl("poly|ns\\(|bs\\(|scale\\(x\\)", text)) {  # bases, at points beyond the range of the data
    wider <- transform(data, x = 2 * x, z = 2 * z)
    case$wider <- fingerprint(model.matrix(model, suppressWarnings(model.frame(model, wider))))
  }
  jsonlite::toJSON(case, auto_unbox = TRUE, digits = I(12), null = "null")
}

writeLines(vapply(readLines("formulas.txt"), describe, ""), "matrices.jsonl")
