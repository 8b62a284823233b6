"""The watch: which predictions of a stream to accept, when its inputs may change.

Each row of the stream passes through these steps, in `stream`:

1. `repeats`: a repeat of a recent input counts for nothing in the later steps, and a long run of them is an alarm.
2. `alarms`: are the scores higher than on the held-out inputs, or the classes in other shares? Has the stream changed
   again, so that earlier labels no longer describe it?
3. `thresholds`: the certified threshold while there is no alarm. Under an alarm, only what labels support.
4. `spot_checks`: a random sample is marked for labelling. `labels` keeps its labels when they come, and tests them.

`watch` has the public class. `measurements` turns the labels into intervals, and `state` saves and restores
everything. `batch` applies the same steps to a set of inputs that has no order in time.
"""

from neuroprofile.serving.watch.watch import Watch

__all__ = ["Watch"]
