"""The `symwin` command."""

import signal
import sys

from symwin import _native


def main() -> int:
    # Python's handler would only set a flag that the native code never looks at.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main([sys.executable, "-m", "symwin"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
