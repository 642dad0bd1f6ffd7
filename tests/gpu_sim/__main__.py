"""The switch: `python -m tests.gpu_sim COMMAND...` runs a command on the simulated GPU."""

import os
import signal
import subprocess
import sys
import tempfile

from . import environment


def main(command):
    if not command:
        return "usage: python -m tests.gpu_sim COMMAND..."
    if command[0] == "python":  # This interpreter, even where its virtual environment is not activated.
        command = [sys.executable, *command[1:]]
    with tempfile.TemporaryDirectory(prefix="gpu-sim-", ignore_cleanup_errors=True) as fresh:
        child = subprocess.Popen(command, env=environment(os.environ.get("GPU_SIM_DIR") or fresh))
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the child as well.
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        status = child.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
