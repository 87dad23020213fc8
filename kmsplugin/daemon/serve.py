"""`kmsplugin serve`."""

import asyncio
from dataclasses import replace

import click

from kmsplugin.daemon.atomic import create_with_folder
from kmsplugin.daemon.backends.local.keyring import Entry, Keyring
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.config.schema import BackendConfig, LocalConfig
from kmsplugin.daemon.errors import ConfigError, KmsError, unexpected
from kmsplugin.daemon.options import HELP_SETTINGS, StrictCommand, example, with_config
from kmsplugin.daemon.server import logs
from kmsplugin.daemon.server.daemon import Daemon


@click.command(
    cls=StrictCommand,
    context_settings=HELP_SETTINGS,
    epilog=example("kmsplugin serve --config /etc/kmsplugin/config.toml"),
)
@click.option("--init", is_flag=True, help="Create the local keyring if it is missing. Use this only on a new cluster.")
@with_config
def serve(source: ConfigSource, init: bool) -> None:
    """Run the daemon that kube-apiserver calls.

    SIGHUP reloads the config, and SIGTERM stops the daemon. Logs go to standard error, as JSON.
    """
    log_output = logs.configure()
    # A config file that goes missing must fail a reload, rather than bring the defaults in.
    source = replace(source, file=source.path)
    config = source.load()
    if init:
        _create_keyring(config.backend[0])
    asyncio.run(Daemon(config, source, log_output).run())


def run(arguments: list[str]) -> int:
    """Returns the exit code. An error ends the log with one last JSON line."""
    try:
        return int(serve.main(arguments[1:], "kmsplugin serve", standalone_mode=False) or 0)
    except click.UsageError as error:
        code, message = 2, f"{error.format_message()} See `kmsplugin serve --help`."
    except click.Abort:
        code, message = 1, "interrupted"
    except KmsError as error:
        code, message = 2 if isinstance(error, ConfigError) else 1, str(error)
    except Exception as error:
        code, message = 1, f"{unexpected(error)}; this is a bug in kmsplugin"
    logs.configure()
    logs.log.error(message, extra={"event": "exit", "exit_code": code})
    return code


def _create_keyring(backend: BackendConfig) -> None:
    """This is the only file that the daemon ever writes, apart from its socket and the socket's lock."""
    if not isinstance(backend, LocalConfig):
        raise ConfigError("--init creates only a local keyring; for this backend, run `kmsplugin key init`")
    entry = Entry.generate(1)
    try:
        create_with_folder(backend.keyring, Keyring((entry,), 1).encode())
    except FileExistsError:
        return
    except OSError as error:
        raise KmsError(f"cannot create keyring {backend.keyring}: {error.strerror}") from None
    logs.log.warning(f"created {backend.keyring}; back it up", extra={"event": "init", "key_id": entry.kek.id})
