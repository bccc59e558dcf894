# Writes R's samples: Rscript write.R
plots <- data.frame(
  rain = c(1.5, NA, 3, 4.25), count = c(1L, 2L, NA, 4L), soil = factor(c("clay", "löss", NA, "clay")),
  block = factor(c(10, 20, 10, 20)), wet = c(TRUE, FALSE, NA, TRUE),
  day = as.Date(c("2021-01-02", "2021-03-04", NA, "2020-12-31")), row.names = c("a", "b", "c", "d")
)
saveRDS(plots, "plots.rds")
save(plots, file = "plots.RData", compress = "xz")
X <- matrix(1:12 / 2, 4, dimnames = list(NULL, c("m1", "m2", "m3")))
y <- c(0.5, NA, 2.5, 3.5)
A <- diag(4)
save(X, y, file = "markers.RData", compress = "bzip2")
save(X, y, A, file = "several.RData")
saveRDS(data.frame(y = y, nir = I(X)), "spectra.rds", compress = FALSE, version = 2)
classes <- data.frame(
  region = factor(c("NA", "EU", NA)),
  hours = as.difftime(c(5, 12, NA), units = "hours"),
  minutes = as.difftime(c(300, 720, NA), units = "mins"),
  count = bit64::as.integer64(c("1", "-5000000000", NA)),
  start = as.POSIXct(c("2021-07-02 23:30", "2021-01-02 08:00", NA), tz = "America/New_York")
)
saveRDS(classes, "classes.rds")
classes$start <- as.POSIXlt(classes$start)
saveRDS(classes, "clock.rds")
saveRDS(data.frame(a = 1:3, a = 4:6, y = 7:9, check.names = FALSE), "twice.rds")
