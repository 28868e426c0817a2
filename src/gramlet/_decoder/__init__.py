"""The small decoder that `train` fits, and its checkpoint."""
