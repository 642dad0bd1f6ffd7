"""The real command line and a real server process."""

import gc
import io
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import httpx
import numpy as np
import psutil

from engines.datatypes import BY_DTYPE
from service.cli import main

COMMAND = [sys.executable, "-m", "service.cli"]
TOKEN = "test-token"


def cli(*arguments, env=None):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=600, env={**os.environ, **(env or {})}
    )


def until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def body(**inputs):
    return {
        "inputs": [
            {"name": name, "datatype": BY_DTYPE[a.dtype].name, "shape": a.shape, "data": a.ravel().tolist()}
            for name, a in inputs.items()
        ]
    }


def ones(*shape):
    return np.ones(shape, np.float32)


class Server:
    def __init__(self, data_dir, *arguments, env=None, token=TOKEN, command=COMMAND):
        self.data_dir = data_dir
        self._log = data_dir.with_name(f"{data_dir.name}-{time.monotonic_ns()}.log")
        flags = ["--data-dir", data_dir, "--port", 0, *(["--admin-token", token] if token else [])]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *map(str, [*flags, *arguments])],
                stdout=log,
                stderr=log,
                env={**os.environ, **(env or {})},
            )
        try:
            self.url = until(self._ready_url, 600)
        except BaseException:
            self.process.kill()
            raise
        self.first_worker_pid = self.worker_pid
        self.address = self.url.removeprefix("http://")
        self.http = httpx.Client(base_url=self.url, timeout=600, trust_env=False)
        headers = {"authorization": f"Bearer {token}"}
        self.admin = httpx.Client(base_url=f"{self.url}/admin", headers=headers, timeout=600, trust_env=False)

    def _ready_url(self):
        assert self.process.poll() is None, self.log
        return (match := re.search(r'ready on ([^"\s]+)["\n]', self.log)) and match[1]

    @property
    def grpc_address(self):
        return re.search(r'gRPC is on ([^"\s]+)', self.log)[1]

    @property
    def log(self):
        return self._log.read_text()

    def command(self, *arguments):
        """Runs a client command such as `promote` against this server, without starting another interpreter."""
        argv = ["trtserve", *map(str, arguments), "--url", self.url, "--admin-token", TOKEN]
        with (
            patch("sys.argv", argv),
            redirect_stdout(io.StringIO()) as out,
            redirect_stderr(io.StringIO()) as err,
        ):
            try:
                status = main()
            except SystemExit as refusal:
                status = refusal.code
            finally:
                gc.unfreeze()
        return subprocess.CompletedProcess(argv, status, out.getvalue(), err.getvalue())

    def upload(self, name, *paths, wait=True, **options):
        files = [("model", (path.name, path.read_bytes())) for path in paths]
        return self.admin.post(f"/models/{name}", params={"wait": wait}, files=files, data=options)

    def deploy(self, name, *paths, **options):
        response = self.upload(name, *paths, **options)
        assert response.status_code == 201, response.text
        return response.json()

    def status(self, name, version):
        return self.admin.get(f"/models/{name}/versions/{version}").json()

    def infer(self, route, **inputs):
        return self.http.post(f"/v2/models/{route}/infer", json=body(**inputs))

    def answer(self, route, **inputs):
        response = self.infer(route, **inputs)
        assert response.status_code == 200, response.text
        output = response.json()["outputs"][0]
        return np.reshape(output["data"], output["shape"])

    @property
    def worker_pid(self):
        return self.workers()[0].pid

    def workers(self):
        return until(psutil.Process(self.process.pid).children)

    def children(self):
        return psutil.Process(self.worker_pid).children()

    def suspend_build(self):
        """Waits for the build process to start, stops it, and returns it."""
        (build,) = until(self.children)
        until(lambda: "-c" in build.cmdline())  # Stopped before its exec, it would block the server too.
        build.suspend()
        return build

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.http.close()
        self.admin.close()
        if self.process.returncode is None:
            status = self.stop()
            assert failure[0] or (status == 0 and "Traceback" not in self.log), self.log
