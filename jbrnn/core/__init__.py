"""What every method shares: statuses, input checks, scaling, sums over rows, linear algebra."""
