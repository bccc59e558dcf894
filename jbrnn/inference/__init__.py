"""The engine: one loop of Levenberg-Marquardt steps, sites and updates of the hyperparameters."""
