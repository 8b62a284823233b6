"""The paper's experiment on text and on a table: its public data, its stored results and its verdicts."""
