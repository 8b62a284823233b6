"""What all transformations share, whatever the kind of input: families, copies, the failure search and suites."""
