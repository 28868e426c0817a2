"""Source tables to a pack, and back."""
