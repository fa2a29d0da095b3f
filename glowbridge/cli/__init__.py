"""The command line. It only parses arguments and prints; `pipeline/` and `tools/` do the work."""

import atexit
import gc
import sys

# PyTorch and large graphs make millions of objects that last, and few cycles to collect.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main() -> None:
    try:
        from glowbridge.cli.process import exiting_cleanly
    except KeyboardInterrupt:  # Nothing handles it yet.
        print("error: interrupted", file=sys.stderr)
        sys.exit(130)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Otherwise Python searches them all again as it exits.
    with exiting_cleanly():
        from glowbridge.cli.commands import app  # Ctrl-C may come during this slow import.

        app(prog_name="glowbridge")
