# Times one R expression as harness.time_function does. Arguments: data script, package, expression, result file.
arguments <- commandArgs(trailingOnly = TRUE)
source(arguments[1])
suppressPackageStartupMessages(library(arguments[2], character.only = TRUE))
run_job <- as.function(list(parse(text = paste("{", arguments[3], "}"))[[1]]))

seconds <- c()
while (length(seconds) < 2 || (length(seconds) < 200 && sum(seconds[-1]) < 2)) {
  start <- Sys.time()
  result <- suppressWarnings(suppressMessages(run_job()))
  seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
  if (length(seconds) == 1 && seconds > 10) seconds <- c(seconds, seconds)
}
peak_mb <- NaN
if (file.exists("/proc/self/status"))
  peak_mb <- as.numeric(gsub("\\D", "", grep("VmHWM", readLines("/proc/self/status"), value = TRUE))) / 1024
values <- c(seconds[1], median(seconds[-1]), peak_mb, as.numeric(result))
writeLines(sprintf("%.17g", replace(values, is.na(values), NaN)), arguments[4])
