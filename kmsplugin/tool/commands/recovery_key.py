"""`kmsplugin recovery-key`."""

import re
from pathlib import Path

import click

from kmsplugin.daemon.formats.recovery import PrivateKey
from kmsplugin.daemon.options import FILE
from kmsplugin.tool.commands.options import Parsed, command, json_option
from kmsplugin.tool.keys.recovery import join_shares, write_key, write_shares
from kmsplugin.tool.keys.shares import MOST_SHARES
from kmsplugin.tool.output import print_json, say, tell


def _threshold(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,2})/([0-9]{1,2})", text)
    if found is None or not 2 <= int(found[1]) <= int(found[2]) <= MOST_SHARES:
        raise ValueError(f"expected K/N such as 3/5, with K at least 2, and N from K to {MOST_SHARES}")
    return int(found[1]), int(found[2])


@command("kmsplugin recovery-key /media/offline/recovery.pem --shares 3/5")
@click.argument("file", type=FILE)
@click.option(
    "--shares",
    type=Parsed("K/N", _threshold),
    help="Split the key into FILE.1 to FILE.N, so that any K of them can rebuild it.",
)
@click.option(
    "--join",
    type=FILE,
    metavar="SHARE",
    multiple=True,
    help="Rebuild a key from its shares. Repeat the flag for each share.",
)
@click.option(
    "--post-quantum", is_flag=True, help="Use ML-KEM-768 with X25519. This adds about 1.1 KB to every encrypted object."
)
@json_option
def recovery_key(
    file: Path, post_quantum: bool, shares: tuple[int, int] | None, join: tuple[Path, ...], as_json: bool
) -> None:
    """Create an offline key that can decrypt the cluster if its KEK is lost.

    It writes the private key to FILE, and prints the public key. Set recovery_public_key in the config to the public
    key, and keep FILE off the cluster.
    """
    if join and (post_quantum or shares):
        raise click.UsageError(
            "--join rebuilds the key as it was created, so it cannot be combined with --shares or --post-quantum."
        )
    key = join_shares(join) if join else PrivateKey.generate(post_quantum=post_quantum)
    if shares:
        written = write_shares(file, key, *shares)
        tell(
            f"Wrote the shares {written[0]} to {written[-1]}. The key itself was not written. "
            "Give each share to a different person."
        )
    else:
        write_key(file, key)
        written = [file]
    if post_quantum:
        tell("Note: this key adds about 1.1 KB to every encrypted object. Upgrade every node before you set it.")
    if as_json:
        fields = {"public_key": str(key.public), "recovery_key": key.public.fingerprint}
        print_json(fields | {"files": list(map(str, written))}, ok=True)
    else:
        say(str(key.public))
