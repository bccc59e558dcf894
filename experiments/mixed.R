# Runs rrBLUP or BGLR for peers.py. Usage: Rscript mixed.R folder rows method [iterations]
# The folder holds y and the inputs as raw doubles, row by row. `results` gets the seconds, and then
# for rrBLUP the two variances, the genetic values and their PEV, or for BGLR the predictions.
arguments <- commandArgs(trailingOnly = TRUE)
doubles <- function(name) {
  path <- file.path(arguments[1], name)
  matrix(readBin(path, "double", file.size(path) / 8), nrow = as.integer(arguments[2]), byrow = TRUE)
}
since <- function(began) as.numeric(Sys.time() - began, units = "secs")
y <- doubles("y")

if (arguments[3] == "rrBLUP") {
  markers <- doubles("markers")
  fit <- function(errors) {
    kernel <- tcrossprod(scale(markers, scale = FALSE))
    rrBLUP::mixed.solve(y[, 1], K = kernel / mean(diag(kernel)), SE = errors)
  }
  model <- fit(TRUE)
  seconds <- median(replicate(3, { began <- Sys.time(); fit(FALSE); since(began) }))
  results <- c(seconds, model$Vu, model$Ve, model$u, model$u.SE^2)
} else {
  terms <- lapply(c("additive", "gaussian"), function(name) list(K = doubles(name), model = "RKHS"))
  iterations <- as.integer(arguments[4])
  y[is.nan(y)] <- NA
  set.seed(0)
  began <- Sys.time()
  model <- BGLR::Multitrait(y, terms, nIter = iterations, burnIn = iterations %/% 6,
                            saveAt = file.path(arguments[1], ""), verbose = FALSE)
  seconds <- since(began)
  predicted <- model$ETAHat
  for (i in model$missing_records) {  # An empty cell also gets what the row's other residuals say.
    seen <- !is.na(y[i, ])
    noise <- model$resCov$R
    left <- solve(noise[seen, seen], y[i, seen] - predicted[i, seen])
    predicted[i, !seen] <- predicted[i, !seen] + noise[!seen, seen, drop = FALSE] %*% left
  }
  results <- c(seconds, t(predicted))
}
writeBin(as.double(results), file.path(arguments[1], "results"))
