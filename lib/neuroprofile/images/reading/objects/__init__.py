"""The data set objects of PyTorch, TensorFlow, Keras and Hugging Face. No framework is imported to recognise one.

`reading.load_data_set` is the entry point. `sources` goes through a data set, `items` takes apart what it yields, and
`names` finds its class names.
"""
