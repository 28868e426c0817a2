"""The reference's operations made fast."""
