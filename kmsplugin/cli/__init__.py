"""The command line. It parses and prints; each command imports what it needs only when it runs."""

import gc
import os
import signal
import sys


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        # First of all: as PID 1, a process ignores SIGTERM until it has a handler. The daemon installs its own
        # before it takes the socket, and only then lets a SIGHUP through.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        # If a standard stream is closed, the next file to be opened would get its number, and the log's lines.
        while (spare := os.open(os.devnull, os.O_RDONLY)) <= 2:
            pass
        os.close(spare)
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    # gRPC's own lines are not JSON. It reads these when it is imported.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

    gc.disable()  # Imports make many objects and no garbage.
    from kmsplugin.cli.root import run
    from kmsplugin.process import forbid_core_dumps

    gc.freeze()
    gc.enable()
    forbid_core_dumps()
    code = run(sys.argv[1:])
    gc.freeze()  # Spares the search for garbage among every module as Python exits.
    sys.exit(code)
