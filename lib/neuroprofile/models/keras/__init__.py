"""Keras models, and our own networks: the only importer of TensorFlow."""
