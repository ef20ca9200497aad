"""The `tensorferry` command, which is a program inside the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).parent / "bin" / "tensorferry"
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # Python stages run in the environment that has this package.
    os.environ.setdefault("TENSORFERRY_PYTHON", sys.executable)
    os.execv(program, ["tensorferry", *sys.argv[1:]])


if __name__ == "__main__":
    main()
