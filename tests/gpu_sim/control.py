"""What a test can see and change in a simulated process: this one, or any other by its pid.

The driver keeps its ledger in a shared file, which is current while the process runs and after it is killed.
"""

import ctypes
import json
import mmap
import os
import re
from ctypes import c_char, c_double, c_int64
from pathlib import Path

from .library import driver

LIVE = (
    "device_allocations",
    "pinned_allocations",
    "engines",
    "execution_contexts",
    "streams",
    "events",
    "graphs",
    "graph_execs",
    "context_retains",
    "context_pushes",
    "device_bytes",
)


def _struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_COUNTS = "batches", "rows", "tokens", "graph_launches"

# These mirror Ledger in driver/driver.h.
_Timing = _struct(
    busy_s=c_double, first_start_s=c_double, last_finish_s=c_double, **dict.fromkeys(_COUNTS, c_int64)
)
_Ledger = _struct(
    initialised=c_int64,
    sticky=c_int64,
    violation_count=c_int64,
    restart_timing=c_int64,
    downloaded_bytes=c_int64,
    live=c_int64 * len(LIVE),
    timing=_Timing * 8,
    calls=_struct(name=c_char * 48, count=c_int64) * 96,
    faults=_struct(name=c_char * 48, skip=c_int64, code=c_int64, times=c_int64) * 32,
    violations=c_char * 256 * 64,
)


def _plain(name):
    return re.sub(r"(_v2|WithFlags)$", "", name) if name.startswith("cu") else name


class Process:
    """A process that has called the driver, with `directory` as its GPU_SIM_DIR."""

    def __init__(self, directory, pid):
        self.pid = pid
        with Path(directory, f"ledger-{pid}").open("r+b") as file:
            self._ledger = _Ledger.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(_Ledger)))

    @property
    def initialised(self):
        return bool(self._ledger.initialised)

    def live(self):
        """How many of each resource are held; all zero when nothing is."""
        return dict(zip(LIVE, self._ledger.live, strict=True))

    def violations(self):
        """The first 64 rules broken since the last reset."""
        texts = self._ledger.violations[: self._ledger.violation_count]
        return [text.value.decode(errors="replace") for text in texts]

    def calls(self, name):
        """How often a driver or TensorRT function was called, or one of these happened.

        "kernel_compilation", "spinning_wait", "memory_call_under_gil" for an allocation or a free, and
        "enqueue_in_profile_N" for each optimization profile but the first.
        """
        return self._call_counts().get(_plain(name), 0)

    def downloaded_bytes(self):
        """How much the streams copied to the host since the last reset, in a CUDA graph or not."""
        return self._ledger.downloaded_bytes

    def fail(self, name, nth=1, code=1, times=1):
        """Make the `nth` call of `name` from now, and `times` calls in all, fail with a CUresult.

        TensorRT's functions return False or None instead. After a sticky code such as 700, every call that
        uses a context fails until `reset`; frees fail too, but still count, so teardown can be checked.
        """
        fault = next(fault for fault in self._ledger.faults if fault.times <= 0)
        fault.name, fault.skip, fault.code = _plain(name).encode(), nth - 1, int(code)
        fault.times = times  # Last, because this arms it.

    def hang(self, name):
        """Make the next call of `name` never return."""
        self.fail(name, code=-1)

    def reset(self):
        """Clear faults, sticky errors, violations, call counts and downloaded bytes."""
        for fault in self._ledger.faults:
            fault.times = 0
        for call in self._ledger.calls:
            call.count = 0
        self._ledger.sticky = self._ledger.violation_count = self._ledger.downloaded_bytes = 0

    def timing(self):
        """The compute timeline of each device that has executed something since `restart_timing`.

        `rows` and `tokens` are summed over the `batches`, padding included. `graph_launches` counts the batches
        that came from a CUDA graph, the product's or TensorRT-RTX's own. Checking a new graph is one such batch.
        """
        return [
            {
                "device": device,
                "busy_s": timing.busy_s,
                "span_s": timing.last_finish_s - timing.first_start_s,
                **{name: getattr(timing, name) for name in _COUNTS},
            }
            for device, timing in enumerate(self._ledger.timing)
            if timing.batches and not self._ledger.restart_timing
        ]

    def restart_timing(self):
        self._ledger.restart_timing = 1

    def report(self):
        return {
            "pid": self.pid,
            "live": self.live(),
            "violations": self.violations(),
            "calls": self._call_counts(),
            "timing": self.timing(),
        }

    def _call_counts(self):
        return {call.name.decode(): call.count for call in self._ledger.calls if call.count}


def processes(directory):
    """Every process, running or not, that has initialised the driver with this GPU_SIM_DIR."""
    ledgers = [path for path in sorted(Path(directory).glob("ledger-*")) if path.stat().st_size]
    found = (Process(directory, int(path.name.removeprefix("ledger-"))) for path in ledgers)
    return [process for process in found if process.initialised]


def write_report(directory):
    process = Process(directory, os.getpid())
    if process.initialised:
        partial = Path(directory, f"partial-{process.pid}")
        partial.write_text(json.dumps(process.report(), indent=2))
        partial.replace(partial.with_name(f"report-{process.pid}.json"))


_own = {}


def _this_process():
    pid = os.getpid()
    if pid not in _own:
        _own[pid] = Process(os.fsdecode(driver().simLedgerDirectory()), pid)
    return _own[pid]


def live():
    return _this_process().live()


def violations():
    return _this_process().violations()


def calls(name):
    return _this_process().calls(name)


def downloaded_bytes():
    return _this_process().downloaded_bytes()


def fail(name, nth=1, code=1, times=1):
    _this_process().fail(name, nth, code, times)


def reset():
    _this_process().reset()


def timing():
    return _this_process().timing()


def restart_timing():
    _this_process().restart_timing()


def report():
    return _this_process().report()
