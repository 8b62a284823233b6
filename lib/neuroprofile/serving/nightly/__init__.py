"""The nightly job, `neuroprofile score`: what happens to a batch's scores once `bulk` has computed them.

- `labels`: the labels that come with the inputs, as output indices.
- `returned_table`: the table of scores, as a reviewer returns it with labels.
- `job`: gathers the scores, has `watch.batch` judge them, and writes the table.
- `summary`: puts the result into words.
"""
