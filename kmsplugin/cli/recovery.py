"""The command that makes a recovery key, whole or in shares, and joins shares again."""

import re
from pathlib import Path

import click

from kmsplugin.cli.options import FILE, Parsed, example, json_flag
from kmsplugin.cli.output import print_json, say, tell


def _threshold(text: str) -> tuple[int, int]:
    from kmsplugin.backends.recovery.shares import MOST_SHARES

    found = re.fullmatch(r"([0-9]{1,2})/([0-9]{1,2})", text)
    if found is None or not 2 <= int(found[1]) <= int(found[2]) <= MOST_SHARES:
        raise ValueError(f"expected K/N such as 3/5, with K at least 2, and N from K to {MOST_SHARES}")
    return int(found[1]), int(found[2])


@click.command(epilog=example("kmsplugin recovery-key /media/offline/recovery.pem --shares 3/5"))
@click.argument("file", type=FILE)
@click.option("--post-quantum", is_flag=True, help="ML-KEM-768 with X25519. It adds about 1.1 KB to every object.")
@click.option("--shares", type=Parsed("K/N", _threshold), help="Write FILE.1 to FILE.N, of which any K give the key.")
@click.option("--join", type=FILE, metavar="SHARE", multiple=True, help="Write the key that these shares give.")
@json_flag
def recovery_key(
    file: Path, post_quantum: bool, shares: tuple[int, int] | None, join: tuple[Path, ...], as_json: bool
) -> None:
    """Write a new recovery private key to FILE, and print its public key.

    Set the public key as recovery_public_key, and keep FILE off the cluster.
    """
    from kmsplugin.backends.recovery import keyfile
    from kmsplugin.core.formats.recovery import PrivateKey

    if join and (post_quantum or shares):
        raise click.UsageError("--join gives back the key as it was made, so it goes with neither of the other flags.")
    key = keyfile.join_shares(join) if join else PrivateKey.generate(post_quantum=post_quantum)
    if shares:
        written = keyfile.write_shares(file, key, *shares)
        tell(f"Wrote {written[0]} to {written[-1]}, and not the key. Give each to another person.")
    else:
        keyfile.write_key(file, key)
        written = [file]
    if post_quantum:
        tell("Note: this key adds about 1.1 KB to every encrypted object. Upgrade every node before you set it.")
    if as_json:
        fields = {"public_key": str(key.public), "recovery_key": key.public.fingerprint}
        print_json(fields | {"files": list(map(str, written))}, ok=True)
    else:
        say(str(key.public))
