"""The paper, replicated and extended. Nothing outside this package knows of its claims or its numbers."""
