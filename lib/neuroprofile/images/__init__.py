"""All that knows about pixels. The rest of the library reaches it through `images.kind.Images`."""
