"""Rewrites that keep a graph's answers, one to a file. `trying` checks each against the original."""
