"""The torch layers that read n-gram memory: a file for each family, and what they share."""
