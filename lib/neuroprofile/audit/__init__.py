"""The audit: where a model breaks, and which of its predictions to accept."""
