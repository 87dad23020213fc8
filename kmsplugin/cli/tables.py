"""The results of the cluster and snapshot commands, for people."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from kmsplugin.cli.output import print_table, say

if TYPE_CHECKING:
    from kmsplugin.backups.needs import Needs
    from kmsplugin.cluster.jobs.check import Evidence
    from kmsplugin.cluster.jobs.reencrypt import Result
    from kmsplugin.cluster.jobs.rows import Row
    from kmsplugin.cluster.jobs.verify import Verification
    from kmsplugin.cluster.judge.findings import Finding


_COLUMNS = {
    "RESOURCE": "resource",
    "ACTIVE KEY": "active",
    "OLD KEY": "old",
    "OTHER PROVIDER": "other_provider",
    "PLAINTEXT": "plaintext",
    "UNOPENABLE": "unopenable",
}
_DRILL_COLUMNS = {"RESOURCE": "resource", "OBJECTS": "objects", "RECOVERABLE": "recoverable", "LOST": "unopenable"}


def print_evidence(evidence: "Evidence") -> None:
    say(f"Active key: {evidence.key_id or 'none'}")
    for etcd in evidence.etcd:
        say(f"etcd: {etcd.endpoint}, cluster {etcd.cluster_id}, revision {etcd.revision}")
    for server in evidence.apiservers:
        about = filter(None, (server.name, server.version, server.address, "this node" if server.this_node else ""))
        say(f"Apiserver: {', '.join(about)}")
    _print_rows(_COLUMNS, evidence.resources)
    print_findings(evidence.findings)
    if evidence.ok:
        say("OK: this node may take the change now." if evidence.change else "OK: all is proven.")
    else:
        verdict = "FAILED" if any(finding.status == "failed" for finding in evidence.findings) else "NOT PROVEN"
        say(f"{verdict}: {'do not make this change yet' if evidence.change else 'see each cure above'}.")


def print_needs(needs: "Needs") -> None:
    say(f"{needs.file}: {needs.kind}, revision {needs.revision}")
    if needs.keys:
        rows = [(use.provider, use.key_id or "-", use.objects, use.old_revisions) for use in needs.keys]
        print_table(("PROVIDER", "KEY ID", "OBJECTS", "OLD REVISIONS"), rows)
    needed = dict.fromkeys(use.key_id or use.provider for use in needs.keys if use.objects)
    say(f"A restore needs {', '.join(needed) or 'no key'}.")
    if exposed := [row for row in needs.plaintext if row.sensitive]:
        counts = [(row.resource, row.objects, row.old_revisions, row.leftovers) for row in exposed]
        print_table(("IN PLAINTEXT", "OBJECTS", "OLD REVISIONS", "IN FREE SPACE"), counts)
    if any(row.old_revisions or row.leftovers for row in exposed):
        say("Old plaintext stays until etcd is compacted and defragmented; see docs/backups.md.")
    if others := [row.resource for row in needs.plaintext if not row.sensitive]:
        say(f"Only ever in plaintext: {', '.join(others)}.")
    if needs.free_bytes:
        say(f"Note: {needs.free_bytes:,} bytes of free space are not blank, and may hold pieces of any old value.")
    for caveat in needs.caveats:
        say(f"Note: {caveat}.")


def print_findings(findings: Iterable["Finding"]) -> None:
    for finding in findings:
        say(f"{finding.status:<10}{finding.evidence}")
        if finding.cure:
            say(f"{'':<10}{'cure' if finding.status == 'failed' else 'to settle it'}: {finding.cure}")


def print_verification(result: "Verification") -> None:
    rows = result.resources
    if result.key_id is None:
        say(f"Recovery key: {result.recovery_key}")
        rows = [row for row in rows if row.old or row.offending]
        _print_rows(_DRILL_COLUMNS, rows)
    else:
        say(f"Active key: {result.key_id}")
        recovery = result.recovery_key or any(row.recoverable for row in rows)
        _print_rows(_COLUMNS | ({"RECOVERABLE": "recoverable"} if recovery else {}), rows)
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
        say("That says nothing of what is unproven above. Only `kmsplugin check` vouches for the cluster.")


def _print_rows(columns: dict[str, str], rows: list["Row"]) -> None:
    if rows:
        print_table(list(columns), [[getattr(row, field) for field in columns.values()] for row in rows])


def _verdict(result: "Verification") -> str:
    objects, shut, offending, recoverable = (
        sum(getattr(row, field) for row in result.resources)
        for field in ("objects", "unopenable", "offending", "recoverable")
    )
    if result.key_id is None and (result.ok or shut):
        if shut:
            return f"FAILED: this key would not bring back {shut} object(s)."
        return f"OK: this key opens all {result.deks} stored DEK(s), which protect {recoverable} object(s)."
    if shut:
        return f"FAILED: {shut} object(s) would not open after a restart. Restart nothing until they do."
    if offending:
        return f"FAILED: {offending} of {objects} object(s) are not under the active key."
    if result.ok:
        return f"OK: all {objects} object(s) are under the active key, and open with their {result.deks} DEK(s)."
    if any(finding.status == "failed" for finding in result.findings):
        return "FAILED: what is stored is sound, but the cluster around it is not."
    if result.unmatched:
        return "FAILED: a resource matched nothing. Check its plural and group, or pass --allow-empty."
    return "FAILED: no DEK is stored, so nothing was proven."


def print_rewrite(result: "Result") -> None:
    rows = [row for row in result.resources if row.objects or row.failed] or result.resources
    fields = ("pending", "unchanged") if result.dry_run else ("rewritten", "unchanged", "vanished", "failed")
    header = ["RESOURCE", "OBJECTS", *("TO PATCH" if field == "pending" else field.upper() for field in fields)]
    print_table(header, [[row.resource, row.objects, *(getattr(row, field) for field in fields)] for row in rows])
    for failure in result.failures:
        say(f"{failure.resource} {failure.name}: {failure.problem}")
    if (more := sum(row.failed for row in rows) - len(result.failures)) > 0:
        say(f"and {more} more")
    if result.dry_run:
        say("Dry run: nothing was changed.")
    elif result.verification:
        say("")
        print_verification(result.verification)
    elif result.failures:
        say("FAILED: mend the causes above, then run `kmsplugin reencrypt` again.")
    elif result.findings and result.ok:
        say("\n".join(finding.evidence for finding in result.findings))
        say("Done: they are stored as that file says, and so NOT under kmsplugin's key.")
    elif result.findings:
        print_findings(result.findings)
        say("FAILED: not every object is under the active key.")
    else:
        say("Every object was offered for a rewrite, but etcd was not read. `kmsplugin check` proves what is stored.")
