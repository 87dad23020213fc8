"""The command tree, and the one place where an error becomes a message and an exit code."""

import contextlib
import errno
import os

import click

from kmsplugin import __version__
from kmsplugin.cli import cluster, keys, node, package, recovery, rollout, snapshot
from kmsplugin.cli.options import example
from kmsplugin.cli.output import print_json, tell
from kmsplugin.core.errors import ConfigError, KmsError, unexpected

_OUTPUT_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@click.group(
    commands=[
        node.serve,
        node.status,
        node.doctor,
        keys.key,
        recovery.recovery_key,
        rollout.enable,
        rollout.disable,
        cluster.encryption_config,
        cluster.check,
        cluster.verify,
        cluster.reencrypt,
        cluster.rotate_keys,
        snapshot.snapshot,
        package.package,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=example("kmsplugin serve --init --keyring keyring.json --socket kms.sock"),
)
@click.version_option(__version__, message="kmsplugin %(version)s")
def root() -> None:
    """A Kubernetes KMS v2 plugin for a local keyring, Vault or a PKCS#11 HSM.

    Exits 0 on success, 1 on a failed check or operation, and 2 on bad usage or config. `enable` and `disable` exit 3
    when they need something first.
    """


def run(arguments: list[str]) -> int:
    try:
        return int(root.main(arguments, "kmsplugin", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "kmsplugin"
        code, message = 2, f"{error.format_message()}\nSee `{command} --help`."
    except click.Abort:
        code, message = 1, "interrupted"
    except KmsError as error:
        code, message = 2 if isinstance(error, ConfigError) else 1, str(error)
    except Exception as error:
        code, message = 1, f"{unexpected(error)}; this is a bug in kmsplugin"
        if isinstance(error, OSError) and error.errno in _OUTPUT_FAULTS and error.filename is None:
            message = f"cannot write the output, which is incomplete: {error.strerror}"
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python would try the rest again as it exits.
    if arguments[:1] == ["serve"]:
        from kmsplugin.server import logs

        logs.configure()
        logs.log.error(message, extra={"event": "exit", "exit_code": code})
        return code
    with contextlib.suppress(OSError):
        tell(f"kmsplugin: {message}")
        if "--json" in arguments:
            print_json({"error": message}, ok=False)
    return code
