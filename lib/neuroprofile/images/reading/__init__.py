"""Reading images: picture files, folders, listings, pixel tables, arrays, uploads and data set objects."""
