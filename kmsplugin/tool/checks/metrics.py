"""The result of `check`, as a file for node_exporter's textfile collector."""

from collections.abc import Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from kmsplugin.daemon import atomic
from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.checks.rows import Row


def write_metrics(path: Path, rows: Sequence[Row] | None, *, ok: bool) -> None:
    """With no `rows`, the objects were not counted, and the file has no counts rather than zeros."""
    registry = CollectorRegistry()
    Gauge("kmsplugin_check_ok", "1 if the last check proved everything.", registry=registry).set(ok)
    Gauge("kmsplugin_check_timestamp_seconds", "When the last check ended.", registry=registry).set_to_current_time()
    objects = Gauge(
        "kmsplugin_check_objects", "Objects that should be encrypted, by state.", ["state"], registry=registry
    )
    for state in ("active", "old", "other_provider", "plaintext", "unopenable") if rows is not None else ():
        objects.labels(state).set(sum(getattr(row, state) for row in rows or ()))
    if not path.parent.is_dir():
        raise KmsError(f"cannot write {path}: its folder does not exist")
    try:
        with atomic.locked_folder(path.parent):
            atomic.write_file(path, generate_latest(registry), 0o644)
    except OSError as error:
        raise KmsError(f"cannot write {path}: {error.strerror}") from None
