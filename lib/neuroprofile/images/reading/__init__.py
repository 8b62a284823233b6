"""Reading images, from whatever holds them, into an `InputSet`. Start with `loading.load_images`.

`loading.FORMATS` is the ordered table of input formats. The first one that recognises a source reads it:

| Source | Module |
|---|---|
| A folder, perhaps with a table of labels | `folders` |
| A picture file | `pictures`, which leaves each file to `decoding` |
| An IDX, .npy or .npz file | `array_files` |
| A table with pictures inside its cells | `embedded` |
| A listing: a table that names picture files | `listing` |
| Any other file, as a table with a column for each pixel | `pixel_tables` |
| A data set object of PyTorch, TensorFlow, Keras or Hugging Face | `objects` |
| An array, or a pair (images, labels) | `arrays` |

To add a format, write a module with two functions: one that says whether a source is in the format, and one that
takes the source and a `ReadOptions` and returns an `InputSet`. Then add a row to `FORMATS`, above any format that
would also claim such a source. A reader that gets a NumPy array can finish with `arrays.image_set`, and one that gets
the names of picture files with `pictures.picture_set`. A new file type that Pillow opens needs only its name in
`decoding._FORMATS`. Describe the format in docs/image-files.md.
"""
