"""cpython.py NAME...: runs CPython's tests of these modules or classes, and reports as TAP does.

A child runs them, so that a test that crashes or hangs does not take the later ones with it.
"""

import os
import select
import signal
import sys
import unittest
from test import support

SECONDS_FOR_ONE = 240


class Result(unittest.TestResult):
    def __init__(self, progress):
        super().__init__()
        self.progress = progress
        self.output = os.dup(1)

    def startTest(self, test):
        os.write(self.progress, f"{test.id()}\n".encode())
        self.failures, self.errors, self.skipped = [], [], []

    def stopTest(self, test):
        faults = "".join(text for _, text in self.failures + self.errors)
        skip = "".join(f" # SKIP {why}" for it, why in self.skipped if it is test)
        verdict = "not ok" if faults else "ok"
        os.write(self.output, f"\n{verdict} {test.id()}{skip}\n{faults}".encode(errors="replace"))


def flatten(suite):
    for it in suite:
        yield from flatten(it) if isinstance(it, unittest.TestSuite) else [it]


def run(tests):
    """Returns those that a crash or a hang kept from starting."""
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        os.setpgid(0, 0)
        unittest.TestSuite(tests).run(Result(writer))
        os.write(writer, b"END\n")
        os._exit(0)
    os.close(writer)
    started = ""
    while not started.endswith("END\n") and select.select([reader], [], [], SECONDS_FOR_ONE)[0]:
        if not (more := os.read(reader, 4096)):
            break
        started += more.decode()
    os.close(reader)
    os.killpg(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    last = (started.split() or [tests[0].id()])[-1]
    if last == "END":
        return []
    print(f"\n# {last} hung or crashed: status {status:#x}", flush=True)
    return tests[[it.id() for it in tests].index(last) + 1 :]


if __name__ == "__main__":
    # As regrtest's default: no outside network, and no huge files.
    support.use_resources = []
    support.verbose = 0
    left = list(flatten(unittest.defaultTestLoader.loadTestsFromNames(sys.argv[1:])))
    while left:
        left = run(left)
