"""`make task-check`: compares text and image answers with those of sentence-transformers and transformers."""
