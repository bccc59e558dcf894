"""The fitted model, and all that is read off it: predictions, draws, effects and a summary."""
