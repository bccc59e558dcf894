"""The Laplace posterior at a fit's end, and the predictions and draws that follow from it."""
