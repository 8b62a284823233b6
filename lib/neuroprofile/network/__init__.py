"""Architectures, training, tracing and gradients: the only importer of TensorFlow."""
