"""Rows of numbers as a kind of input: tables, other arrays, and traces that were computed elsewhere."""
