"""What an audit measures, one topic to a module. `audit.pipeline` calls these functions in order.

A function named `measure_...` takes what it needs as arguments, changes none of them, and returns its `Findings`.
Nearly all start from the table of outcomes, which `audit.outcomes` describes.
"""
