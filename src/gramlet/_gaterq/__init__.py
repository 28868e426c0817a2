"""GateRQ: scoring lookups, calibrating thresholds, and reading a ladder to a budget."""
