"""Two-sample tests, effect sizes, intervals and detection metrics."""
