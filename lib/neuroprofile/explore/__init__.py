"""A finished run under the user's hands. `probe` and `failures` compute; the `*_panel` modules are the widgets."""
