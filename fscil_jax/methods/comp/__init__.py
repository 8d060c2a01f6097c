"""Comp-FSCIL, and our variant of it."""
