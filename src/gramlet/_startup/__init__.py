"""A folder that `gramlet run` puts on PYTHONPATH. What it holds may import only the standard library."""
