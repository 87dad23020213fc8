"""The entry point. It picks `serve` before it imports anything else, so the daemon loads none of the tool."""

import gc
import os
import signal
import sys


def main() -> None:
    # gRPC reads these when it is imported. Its own log lines are not JSON.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # gRPC's own resolver waits for a silent DNS server even when the name is in /etc/hosts.
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
    gc.disable()  # Imports make many objects and no garbage.
    if sys.argv[1:2] == ["serve"]:
        _prepare_to_serve()
        from kmsplugin.daemon.serve import run
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        from kmsplugin.tool.main import run
    from kmsplugin.daemon.linux import forbid_core_dumps

    gc.freeze()
    gc.enable()
    forbid_core_dumps()
    code = run(sys.argv[1:])
    gc.freeze()  # This spares a search for garbage among every module as Python exits.
    sys.exit(code)


def _prepare_to_serve() -> None:
    # As PID 1, a process ignores SIGTERM until it has a handler. The daemon installs its own before it takes the
    # socket, and only then lets a SIGHUP through.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    # If a standard stream is closed, the next file to be opened would get its number, and with it the log's lines.
    while (spare := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(spare)


if __name__ == "__main__":
    main()
