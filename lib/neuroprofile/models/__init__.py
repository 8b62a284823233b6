"""Reading the logits and the hidden activations of a trained classifier, whatever its framework.

`classifier.Classifier` is the entry point. It assumes nothing about how a model is built, and finds out by running
it. For each shape of input, a `reader.Reader` takes four steps, once:

1. **The probe call** (`layouts`, `probe`). The model is called on three inputs of noise, in the first layout that it
   accepts, such as channels first. The call records every operation, and the tensors that enter and leave each layer.
2. **Finding the head** (`outputs`, `architecture`). The record shows which output holds the class scores, and
   whether a softmax or sigmoid produced them. It also shows the *head*, which is the last layer with a weight matrix.
   The head's input is the penultimate activations, which the library calls the *profile*.
3. **Planning the taps** (`plan`). A *tap* is a place at which a tensor is read during a forward pass. The plan has
   taps for the profile, for the logits, and for any further layers. Feature maps are pooled per channel (`pooling`).
4. **The self-check** (`reader`). On the first batch, the model must be deterministic, and must treat each input
   independently of the others. On every batch, the logits that we read must reproduce the model's own output.

These steps are shared. A framework only supplies a `base.Backend`, which reports what a call did and reads the taps of
a plan: see `torch`, `keras`, `onnx` and `tflite`. To add a framework, subclass `Backend` in a new module, or
`graphs.GraphBackend` if its models are static graphs. Import the framework only there, and add a row to
`opening.FRAMEWORKS`.

A `tracing.TracingBackend` skips these steps, and gives its trace itself. `text` is the one for Hugging Face sequence
classifiers. It takes a model apart with `text_parts`, and tokenizes and batches texts with `tokens`.

Loading, resizing and normalising inputs is no part of this package. It reaches them through
`preprocessor.Preprocessor`.
"""
