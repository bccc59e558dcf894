"""Each of the networks' choices, against what else it could have been."""
