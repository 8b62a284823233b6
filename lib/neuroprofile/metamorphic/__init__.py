"""Transforms, noise, the failure search and suites."""
