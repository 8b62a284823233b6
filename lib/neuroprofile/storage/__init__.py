"""Result folders, manifests, atomic writes, and the migrations from older stored formats."""
