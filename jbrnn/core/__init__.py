"""What every method shares: statuses, checks of the input, scalings and sums over rows."""
