"""Conversions of what older releases stored, with one module for each stored format.

A file is converted once, while it is loaded, so the rest of the library sees only the current form. These modules
work on plain arrays and dictionaries, and import nothing from the packages above `storage`.
"""
