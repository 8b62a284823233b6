"""The audit: where a model breaks, and which of its answers to accept."""
