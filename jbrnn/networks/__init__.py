"""What is fitted: `init` and `apply` pairs, their starting weights and their size."""
