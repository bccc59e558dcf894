"""Turns a table's columns into the features and the targets that a fit takes."""
