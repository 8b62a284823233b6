"""Two-sample tests, effect sizes, detection metrics and the paper's claims."""
