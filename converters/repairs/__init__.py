"""Rewrites that keep a graph's answers, one to a file. Each returns a new model, or None if it does not apply."""
