"""A finished audit or study at work on new inputs: scoring, bulk scoring and the watch."""
