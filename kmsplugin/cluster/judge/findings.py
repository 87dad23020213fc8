"""The judge's answers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Question = Literal["seen", "opens", "agree", "encrypted", "retire"]


@dataclass(frozen=True)
class Finding:
    status: Literal["proven", "failed", "unproven"]
    question: Question
    evidence: str
    cure: str = ""  # For one that is unproven, what would settle it.

    def __str__(self) -> str:
        return f"{self.evidence}; {self.cure}" if self.cure else self.evidence


def all_proven(findings: Iterable[Finding]) -> bool:
    return all(finding.status == "proven" for finding in findings)


def failures(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.status == "failed"]
