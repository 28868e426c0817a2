"""What each format would cost, and whether it fits a machine."""
