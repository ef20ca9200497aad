"""An endpoint in a process of its own, which runs the statements that a test gives it."""

import ast
import signal
import subprocess
import sys

_PROGRAM = """
import ast, sys
import numpy as np
import tensorferry

endpoint = tensorferry.Endpoint(sys.argv[1], config=ast.literal_eval(sys.argv[2]))
for line in sys.stdin:
    result = None
    exec(line)
    print(repr(result), flush=True)
"""


class Remote:
    def __init__(self, name, config=None):
        self.popen = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, name, repr(config or {})],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, statement):
        print(statement, file=self.popen.stdin, flush=True)
        return ast.literal_eval(self.popen.stdout.readline())

    def value(self, expression):
        return self.run(f"result = {expression}")

    def exit(self):
        self.popen.communicate()
        assert self.popen.returncode == 0

    def kill(self):
        self.popen.send_signal(signal.SIGKILL)
        self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.kill()
        self.popen.__exit__(*details)
