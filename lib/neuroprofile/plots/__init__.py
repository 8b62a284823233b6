"""Functions that take a DataFrame and return a figure, in one theme."""
