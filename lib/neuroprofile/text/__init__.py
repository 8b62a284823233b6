"""Text as a kind of input: reading texts, their transformations, duplicates and traits, and showing an edit."""
