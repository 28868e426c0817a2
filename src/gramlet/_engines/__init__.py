"""Run models on packs, in the libraries that people already use."""
