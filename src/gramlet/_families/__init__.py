"""A file for each family of models: how its checkpoints name its tables, and how it hashes into them."""
