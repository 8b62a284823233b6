"""Pages made from a run folder: templates, and the little code that fills them."""
