"""Turns text and images into a plan's inputs, and its outputs into answers. Everything here blocks."""
