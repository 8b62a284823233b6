"""Images in: Fashion-MNIST and users' files."""
