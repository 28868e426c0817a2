"""Trellis codes: programs, records, and the readable reference that every kernel must match."""
