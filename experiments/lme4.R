# Runs lme4 for mixed_models.py. Usage: Rscript lme4.R table.csv formula factor...
# It prints the seconds, the log-likelihood, and then the entries of each covariance.
arguments <- commandArgs(trailingOnly = TRUE)
table <- read.csv(arguments[1])
for (name in arguments[-(1:2)]) table[[name]] <- factor(table[[name]])
suppressMessages(library(lme4))
fit <- function() lmer(as.formula(arguments[2]), table)
model <- fit()
seconds <- median(replicate(3, system.time(fit())[["elapsed"]]))
cat(format(c(seconds, logLik(model), unlist(VarCorr(model)), sigma(model)^2), digits = 12))
