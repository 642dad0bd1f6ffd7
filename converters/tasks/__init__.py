"""Reads a model's task from its Hugging Face files, and makes the graph that carries the task out."""
