"""Mean functions: networks, fixed effects and an intercept, with their starts and their sizes."""
