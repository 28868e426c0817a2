"""Torch layers that read n-gram memory, and a small decoder that carries them."""
