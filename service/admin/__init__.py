"""The routes that upload and manage models."""
