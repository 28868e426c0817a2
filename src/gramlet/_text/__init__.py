"""Reading corpora and facts, and cutting them into tokens."""
