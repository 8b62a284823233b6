"""The theme, the figures that are drawn more than once, and templating."""
