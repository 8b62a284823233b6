"""Families of changes, the search for failures among them, and suites of what it finds."""
