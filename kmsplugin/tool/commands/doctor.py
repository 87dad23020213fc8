"""`kmsplugin doctor`."""

from collections import Counter
from pathlib import Path

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.checks.doctor import examine
from kmsplugin.tool.commands.options import command, file_option, json_option, manifest_option
from kmsplugin.tool.output import counted, print_json, say


@command("kmsplugin doctor")
@json_option
@file_option("--encryption-config", "in_use", help="The EncryptionConfiguration that the apiserver is using.")
@manifest_option
@with_config
def doctor(source: ConfigSource, in_use: Path | None, manifest: Path | None, as_json: bool) -> int:
    """Find what is wrong on this node, and say how to fix it.

    It checks the config, file permissions, the backends, the daemon and the apiserver's settings, and changes nothing.

    Exits with 1 if anything fails, and with 0 if there are only warnings.
    """
    findings = []
    for finding in examine(source, in_use, manifest):
        findings.append(fields := finding.for_doctor())
        if not as_json:
            say(f"{fields['level']:<9}{finding.topic}: {finding.message}")
            if finding.fix:
                say(f"{'':<9}fix: {finding.fix}")
    levels = Counter(finding["level"] for finding in findings)
    if as_json:
        print_json({"findings": findings}, ok=not levels["failure"])
    else:
        say(f"{counted(levels['failure'], 'failure')}, {counted(levels['warning'], 'warning')}")
    return 1 if levels["failure"] else 0
