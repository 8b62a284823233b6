"""The error model: which predictions are wrong. docs/errors.md gives the reasoning."""
