"""The command line. It only parses arguments and prints; `pipeline/` and `tools/` do the work."""

import sys


def main() -> None:
    try:
        from glowbridge.cli.process import exiting_cleanly
    except KeyboardInterrupt:  # Nothing handles it yet.
        print("error: interrupted", file=sys.stderr)
        sys.exit(130)
    with exiting_cleanly():
        from glowbridge.cli.commands import app  # Ctrl-C may come during this slow import.

        app(prog_name="glowbridge")
