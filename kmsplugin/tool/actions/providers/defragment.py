"""The end of `enable`: takes the values that it has replaced out of etcd's database, and so out of the next backup."""

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.actions.scrub import folders, members
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.finding import Finding


def can_defragment(survey: Survey) -> bool:
    """kine, which has no cluster id, cannot."""
    return all(etcd.cluster_id for etcd in survey.etcds)


def defragment_every_etcd(survey: Survey) -> list[Finding]:
    """Returns what is left for the operator to do."""
    try:
        local = folders.members_here(survey.etcds, survey.node.settings if survey.node else None, None)
        for etcd in survey.etcds:
            members.defragment(etcd, local)
        return [finding for etcd in survey.etcds for finding in members.left_to_do(etcd)]
    except KmsError as error:
        message = f"every object is encrypted, but etcd's next backup would still hold the old plaintext: {error.cause}"
        return [Finding("failed", "etcd", message, error.fix or "bring etcd back")]


def what_backups_hold(survey: Survey, *, defragmented: bool) -> str:
    if defragmented:
        return "New etcd snapshots hold none of the old values."
    if can_defragment(survey):
        return "New etcd snapshots still hold the old plaintext, until you run `kmsplugin scrub`."
    return "kine cannot be defragmented, so its backups still hold the old plaintext; see docs/scrub.md#kine."
