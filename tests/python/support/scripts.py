"""Python programs that a test runs beside itself, and talks to by lines."""

import contextlib
import subprocess
import sys
import textwrap


class Script(subprocess.Popen):
    def __init__(self, code, *arguments, prefix=(), **options):
        source = "import os, sys, tensorferry\n" + textwrap.dedent(code)
        command = [*prefix, sys.executable, "-u", "-c", source, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__(command, text=True, **pipes, **options)

    def read(self):
        line = self.stdout.readline()
        assert line, f"it ended with {self.wait()}"
        return line.strip()

    def tell(self, line=""):
        print(line, file=self.stdin, flush=True)

    def __exit__(self, *error):
        self.kill()
        with contextlib.suppress(BrokenPipeError):
            super().__exit__(*error)
