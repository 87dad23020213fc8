"""The result of one check."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from kmsplugin.daemon.codes import Code
from kmsplugin.tool.output import say
from kmsplugin.tool.wording import counted

_DOCTOR_LEVELS = {"proven": "ok", "failed": "failure", "unproven": "warning", "warning": "warning"}


class Finding(msgspec.Struct, frozen=True, rename={"topic": "question", "message": "evidence", "fix": "cure"}):
    """What was found, and what to do about it. It is written to JSON under the names that `check --json` uses.

    "unproven" means that something could not be seen, which never counts as good. "warning" is a risk for later,
    which fails no command.
    """

    status: Literal["proven", "failed", "unproven", "warning"]
    topic: str
    message: str
    fix: str = ""
    follows: bool = False  # It is a consequence of the first finding, and needs no fix of its own.
    caution: str = ""  # What would make it worse.
    code: Code = Code.NONE
    about: tuple[str, ...] = ()  # The backends, key ids and objects that it concerns.

    def __str__(self) -> str:
        return f"{self.message}; {self.fix}" if self.fix else self.message

    def for_doctor(self) -> dict[str, object]:
        """The same under the names that `doctor --json` uses."""
        return {
            "level": _DOCTOR_LEVELS[self.status],
            "check": self.topic,
            "message": self.message,
            "mend": self.fix,
            "follows": self.follows,
            "caution": self.caution,
            "code": self.code,
            "about": self.about,
        }


def all_proven(findings: Iterable[Finding]) -> bool:
    return all(finding.status in ("proven", "warning") for finding in findings)


def failures(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.status == "failed"]


def merged(*findings: Iterable[Finding]) -> list[Finding]:
    """All of them in order, each once."""
    return list(dict.fromkeys(itertools.chain(*findings)))


def print_findings(findings: Iterable[Finding], *, as_doctor: bool = False) -> None:
    """`doctor` has its own words for the status, and also shows the topic."""
    for finding in findings:
        status, message = finding.status, finding.message
        if finding.follows:
            say(f"{'':<10}as a result: {textwrap.shorten(message, 200, placeholder=' ...')}")
            continue
        say(f"{_DOCTOR_LEVELS[status]:<10}{finding.topic}: {message}" if as_doctor else f"{status:<10}{message}")
        for label, text in (("fix", finding.fix), ("caution", finding.caution)):
            if text:
                say(f"{'':<10}{label}: {text}")


def tally(findings: Sequence[Finding]) -> str:
    """Such as "2 checks failed, and 1 could not be proven"."""
    findings = [finding for finding in findings if not finding.follows]
    failed, unproven = len(failures(findings)), sum(finding.status == "unproven" for finding in findings)
    if not failed:
        return f"{counted(unproven, 'check')} could not be proven"
    return f"{counted(failed, 'check')} failed" + (f", and {unproven} could not be proven" if unproven else "")
