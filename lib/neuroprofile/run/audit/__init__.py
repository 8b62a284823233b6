"""`neuroprofile audit`: its settings, its folder and its gates. notebooks/audit.ipynb has the steps."""
