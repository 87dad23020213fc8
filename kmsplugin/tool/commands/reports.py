"""The tables of `check`, `verify` and the commands that end with a verification."""

from collections.abc import Mapping

from kmsplugin.tool.actions.verify import Verification
from kmsplugin.tool.checks.rows import Row
from kmsplugin.tool.finding import failures, print_findings, tally
from kmsplugin.tool.output import print_table, say
from kmsplugin.tool.wording import counted

_COLUMNS = {
    "RESOURCE": "resource",
    "ACTIVE KEY": "active",
    "OLD KEY": "old",
    "OTHER PROVIDER": "other_provider",
    "PLAINTEXT": "plaintext",
    "UNREADABLE": "unopenable",
}
_DRILL_COLUMNS = {"RESOURCE": "resource", "OBJECTS": "objects", "RECOVERABLE": "recoverable", "LOST": "unopenable"}


def print_rows(rows: list[Row], columns: Mapping[str, str] = _COLUMNS) -> None:
    if rows:
        print_table(list(columns), [[getattr(row, field) for field in columns.values()] for row in rows])


def print_verification(result: Verification) -> None:
    rows = result.resources
    if result.key_id is None:
        say(f"Recovery key: {result.recovery_key}")
        rows = [row for row in rows if row.old or row.offending]
        print_rows(rows, _DRILL_COLUMNS)
    else:
        say(f"Active key: {result.key_id}")
        recovery = result.recovery_key or any(row.recoverable for row in rows)
        print_rows(rows, _COLUMNS | ({"RECOVERABLE": "recoverable"} if recovery else {}))
    for row in rows:
        for offender in row.offenders:
            say(f"{row.resource} {offender.name}: {offender.problem}")
        if more := row.offending - len(row.offenders):
            say(f"{row.resource}: and {more} more")
    for resource in result.unmatched:
        say(f"{resource}: no objects found")
    print_findings(result.findings)
    say(_verdict(result))
    if result.ok and result.findings:
        say("This result does not cover what is unproven above. `kmsplugin check` covers the whole cluster.")


def _verdict(result: Verification) -> str:
    objects, unreadable, offending, recoverable = (
        sum(getattr(row, field) for row in result.resources)
        for field in ("objects", "unopenable", "offending", "recoverable")
    )
    deks = counted(result.deks, "DEK")
    if result.key_id is None and unreadable:
        return f"FAILED: this key would not recover {counted(unreadable, 'object')}."
    if result.key_id is None and result.ok:
        return f"OK: this key decrypts every stored DEK ({deks}, for {counted(recoverable, 'object')})."
    if unreadable:
        return (
            f"FAILED: {counted(unreadable, 'object')} would be unreadable after a restart. "
            "Do not restart anything until this is fixed."
        )
    if offending:
        return f"FAILED: not under the active key: {offending} of {counted(objects, 'object')}."
    if result.ok:
        return f"OK: every object is under the active key and can be decrypted ({counted(objects, 'object')}, {deks})."
    if failures(result.findings):
        return f"FAILED: the stored objects are fine, but {tally(result.findings)}. See the fixes above."
    if result.unmatched:
        return "FAILED: a resource has no objects. Check its plural name and its group, or pass --allow-empty."
    return "FAILED: no DEK is stored, so nothing was proven."
