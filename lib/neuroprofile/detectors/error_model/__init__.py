"""The error model: the *risk* that a classifier's prediction is wrong.

An input is scored in three steps:

1. `encoding`: the network traces the input and a few test-time augmentations of it. Each trace is reduced to its
   logits and a short embedding of every layer, and those are averaged.
2. `features`: a few numbers are computed from that average. Some come from the logits, and the others from three
   linear `probes` on the embeddings.
3. `fitted`: one logistic `regression` on the features gives the chance that the prediction is wrong, and a second the
   chance that the input is out of distribution (OOD). The risk is the chance of either.

It is learnt from labelled inputs that the network was not trained on, and from transformed copies of them, which make
the network err more often (`examples`). `fitting` learns the probes and the regressions by cross-fitting, and
validates them. `refitting` adapts the result to a new source of inputs. `model` has the public class.
"""
