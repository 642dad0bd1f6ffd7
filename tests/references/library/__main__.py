"""Answers pickled calls on standard input, so that the libraries are imported once for all the tests."""

import importlib
import os
import pickle
import sys
import traceback

replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # What a library prints must not land among the replies.
while sys.stdin.buffer.peek(1):
    name, arguments, keywords = pickle.load(sys.stdin.buffer)
    module, function = name.split(".")
    try:
        result = getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments, **keywords)
        reply = pickle.dumps((result, None))
    except Exception:
        reply = pickle.dumps((None, traceback.format_exc()))
    replies.write(reply)
    replies.flush()
