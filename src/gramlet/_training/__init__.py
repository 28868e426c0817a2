"""Train a decoder and its n-gram memory on text."""
