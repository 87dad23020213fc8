"""What `enable`, `disable` and `migrate` have in common: four stages on every node, of which the third rewrites."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kmsplugin.daemon.atomic import locked_folder
from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.actions.engine import Do, Refuse, Step, Wait
from kmsplugin.tool.actions.rewrite import Rewriter
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube.lock import Turn
from kmsplugin.tool.output import tell

REWRITING = Turn("rewriting objects")
_MOST_REWRITES = 3


@dataclass(frozen=True)
class RewriteObjects:
    """Stage 3."""

    groups: Sequence[ObjectGroup]

    @property
    def resources(self) -> str:
        return ", ".join(dict.fromkeys(layout.label(group.resource) for group in self.groups))

    def step(self) -> Do["RewriteObjects"]:
        return Do(self, REWRITING)


class StageThree:
    """Rewrites objects, and gives up on those that a rewrite does not change."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._rewrites = survey, 0

    def apply(self, action: RewriteObjects) -> None:
        self._rewrites += 1
        if self._rewrites > _MOST_REWRITES:
            raise KmsError(
                "some objects stay as they are when rewritten, so no old key or provider was removed",
                "`kmsplugin check` names them",
            )
        tell(f"Stage 3: rewriting {action.resources}.")
        Rewriter(self._survey).move(action.groups)


@dataclass(frozen=True)
class Outcome:
    """What the command prints."""

    ok: bool
    stage: int
    dry_run: bool
    findings: list[Finding] = field(default_factory=list)  # What must happen first.
    differences: list[str] = field(default_factory=list)
    note: str = ""  # What the last line must also say.

    @classmethod
    def of(cls, step: Step[object], stage: int, *, dry_run: bool) -> "Outcome":
        findings = step.findings if isinstance(step, Wait | Refuse) else []
        return cls(not findings, stage, dry_run, findings)


@contextlib.contextmanager
def changing_files_in(folder: Path, *, dry_run: bool) -> Iterator[None]:
    """Locks the folder, so that two runs on one node do not interleave even while the API is down."""
    try:
        with contextlib.nullcontext() if dry_run else locked_folder(folder):
            yield
    except OSError as error:
        raise KmsError(f"cannot change {error.filename or folder}: {error.strerror}") from None
    except KeyboardInterrupt:
        raise KmsError("interrupted, and nothing is lost; run the same command again to continue") from None
