"""From a table and its columns' roles to a fit, predictions, folds and scores.

The command and the estimators both go this way, and so agree:

    Dataset  ->  Design  ->  TableModel  ->  Predictions

A `Dataset` is a table with its targets, a `Design` its training rows as a `Recipe`'s model takes
them, and a `TableModel` the fit with what reads new rows for it.
"""
