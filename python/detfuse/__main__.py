"""The `detfuse` command."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and so would the command.
    os.execv(Path(__file__).parent / "bin/detfuse", ["detfuse", *sys.argv[1:]])


if __name__ == "__main__":
    main()
