"""What the core tells the operator about a backend's keys, in the log and in `status`."""

import logging

from kmsplugin.core.errors import quoted
from kmsplugin.core.report import BackendReport
from kmsplugin.core.state import BackendState

log = logging.getLogger("kmsplugin")

CANNOT_DERIVE = "this key cannot derive an intermediate key; use an AES key, or set key_hierarchy = false"
_LEVELS = {"ok": logging.INFO, "degraded": logging.WARNING, "failed": logging.ERROR}


LOST = "no longer has"


def lost_keys(backend: str, ids: list[str]) -> str:
    return (
        f"{backend} {LOST} {', '.join(ids)}; restore what was lost, "
        "or run `kmsplugin reencrypt` before any apiserver restarts"
    )


def replaced_key(kek_id: str) -> str:
    return (
        f"{kek_id} no longer opens what it wrapped, so its material was replaced. Restart nothing: put the old key "
        "back, or run `kmsplugin key rotate` and `kmsplugin reencrypt --all`, and then reload"
    )


def missing_key(key_id: str) -> str:
    return f"the apiserver has lately asked for key id {quoted(key_id)}, which this node lacks, so its reads fail"


def log_key_changes(backend: str, before: BackendState, after: BackendState) -> None:
    extra = {"backend": backend}
    if lost := sorted(after.lost - before.lost):
        log.error(lost_keys(backend, lost), extra={**extra, "event": "keys_lost", "key_ids": lost})
    elif gone := sorted(before.keks.keys() - after.keks.keys()):
        log.info("old keys were retired", extra={**extra, "event": "keys_retired", "key_ids": gone})
    elif before.candidate and after.candidate and after.candidate.version < before.candidate.version:
        log.error(
            f"the active key went back from {before.candidate.id} to {after.candidate.id}, and no key was lost; "
            "run `kmsplugin reencrypt` to bring every object under it",
            extra={**extra, "event": "key_went_back"},
        )
    for kek_id in sorted(after.replaced - before.replaced):
        log.error(replaced_key(kek_id), extra={**extra, "event": "key_replaced", "key_ids": [kek_id]})


def log_health(backend: BackendReport, key_id: str | None) -> None:
    log.log(
        _LEVELS[backend.state],
        f"{backend.name} is {backend.state}" + (f": {backend.cause}" if backend.cause else ""),
        extra={
            "event": "state",
            "backend": backend.name,
            "state": backend.state,
            "cause": backend.cause,
            "grace_left_seconds": backend.grace_left_seconds and round(backend.grace_left_seconds),
            "key_id": key_id,
        },
    )


def log_dropped(kek_ids: list[str]) -> None:
    log.warning(
        "the new config leaves these keys out; whatever is still stored under them is unreadable",
        extra={"event": "keys_dropped", "key_ids": kek_ids},
    )
