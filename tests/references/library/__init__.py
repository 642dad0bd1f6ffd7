"""Runs in the environment of requirements.txt, which need not hold trtserve's own packages."""
