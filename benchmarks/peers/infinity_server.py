"""Runs Infinity's own command in the folder given first, with ONNX Runtime held to this process's cores.

By default ONNX Runtime starts a thread on each core of the machine, whatever `taskset` says.
"""

import os
import sys

import onnxruntime

_open_session = onnxruntime.InferenceSession.__init__


def _open_on_own_cores(self, path, sess_options=None, *arguments, **keywords):
    sess_options = sess_options or onnxruntime.SessionOptions()
    sess_options.intra_op_num_threads = len(os.sched_getaffinity(0))
    _open_session(self, path, sess_options, *arguments, **keywords)


if __name__ == "__main__":
    onnxruntime.InferenceSession.__init__ = _open_on_own_cores
    os.chdir(sys.argv.pop(1))

    from infinity_emb.cli import cli

    cli()
