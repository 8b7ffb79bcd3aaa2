"""Gradient accumulation whose bits do not depend on the number of ranks."""
