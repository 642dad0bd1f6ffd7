"""Everything a user talks to: the HTTP server and the command line."""

__version__ = "0.1.0"
