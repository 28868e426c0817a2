"""The jobs that join checkpoints, codecs and packs."""
