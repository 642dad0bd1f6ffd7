"""Takes a request's text or images through a version's model: prepared on threads, and run in pieces."""
