"""What is loaded: models, their queues and their workers."""
