"""The data set objects of PyTorch, TensorFlow, Keras and Hugging Face. No framework is imported to recognise one."""

from neuroprofile.images.reading.objects.reading import is_data_set, load_data_set

__all__ = ["is_data_set", "load_data_set"]
