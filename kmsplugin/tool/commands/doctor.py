"""`kmsplugin doctor`."""

from collections import Counter

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.checks.doctor import examine
from kmsplugin.tool.checks.survey import ClusterFlags
from kmsplugin.tool.commands.cluster_options import with_cluster
from kmsplugin.tool.commands.options import command, json_option
from kmsplugin.tool.finding import print_findings
from kmsplugin.tool.output import print_json, say
from kmsplugin.tool.wording import counted


@command("kmsplugin doctor")
@json_option
@with_cluster()
@with_config
def doctor(source: ConfigSource, where: ClusterFlags, as_json: bool) -> int:
    """Find out what is broken, and say how to fix it.

    It looks at this node's files, backends and daemon, at a sample of etcd, and at the apiserver. It needs none of them
    to work, and changes nothing. The root cause comes first, with the command that fixes it.

    Exits with 1 if anything fails, as when the apiserver cannot read its data, and with 0 if there are only warnings.
    """
    findings = examine(source, where)
    levels = Counter(finding.for_doctor()["level"] for finding in findings if not finding.follows)
    if as_json:
        print_json({"findings": [finding.for_doctor() for finding in findings]}, ok=not levels["failure"])
    else:
        print_findings(findings, as_doctor=True)
        say(f"{counted(levels['failure'], 'failure')}, {counted(levels['warning'], 'warning')}")
    return 1 if levels["failure"] else 0
