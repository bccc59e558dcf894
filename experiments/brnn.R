# Runs R's brnn for peers.py. Usage: Rscript brnn.R folder inputs neurons epochs seeds
# The folder holds x, y and new (rows to predict) as raw doubles, row by row. Each seed adds one
# row to the file `results`: seconds, epochs, gamma, and then the predictions.
suppressMessages(library(brnn))
arguments <- commandArgs(trailingOnly = TRUE)
sizes <- as.integer(arguments[-1])
doubles <- function(name) {
  path <- file.path(arguments[1], name)
  readBin(path, "double", file.size(path) / 8)
}
x <- matrix(doubles("x"), ncol = sizes[1], byrow = TRUE)
new <- matrix(doubles("new"), ncol = sizes[1], byrow = TRUE)
y <- doubles("y")

results <- lapply(seq_len(sizes[4]), function(seed) {
  set.seed(seed)
  began <- Sys.time()
  model <- brnn(x, y, neurons = sizes[2], epochs = sizes[3], verbose = FALSE)
  seconds <- as.numeric(Sys.time() - began, units = "secs")
  # R's counter ends one past the last epoch.
  c(seconds, model$epoch - 1, model$gamma, predict(model, new))
})
writeBin(as.double(unlist(results)), file.path(arguments[1], "results"))
