"""Writes a rollout's files, or in a dry run shows how they would differ."""

import difflib
import itertools
from collections.abc import Iterator
from pathlib import Path

from kmsplugin.daemon import atomic
from kmsplugin.tool import goyaml
from kmsplugin.tool.actions.providers.inspection import Inspection, kept_file
from kmsplugin.tool.actions.providers.steps import Action, PrepareToJoin, ReplaceFile, Restart, StageFile
from kmsplugin.tool.encryption import document, stages
from kmsplugin.tool.encryption.document import holds_keys
from kmsplugin.tool.kube import kubeadm
from kmsplugin.tool.node import manifest_edit
from kmsplugin.tool.node.flags import FlagChanges, flags_to_keep
from kmsplugin.tool.node.installers import distribution_of, instructions_for
from kmsplugin.tool.node.manifest import parse_manifest
from kmsplugin.tool.node.rancher import Distribution
from kmsplugin.tool.node.settings import ApiserverSettings
from kmsplugin.tool.output import tell


def write_file(inspection: Inspection, draft: StageFile) -> list[Path]:
    """Returns the copies that it has kept: of the earlier providers, and of a file that was not ours to replace."""
    file, kept = inspection.file.resolve(), []
    if inspection.request.enabling and (earlier := _earlier_file(inspection)):
        kept.append(_keep(earlier, kept_file(inspection.file)))
    if not file.exists():
        atomic.write_file(file, draft.data)
        return kept
    if (
        inspection.current.file is None or not file.samefile(inspection.current.file.path)
    ) and file.read_bytes() != draft.data:
        kept.append(_keep(file.read_bytes(), file.with_name(f"{file.name}.unused")))
    if holds_keys(draft.rules) and not holds_keys(inspection.rules):
        file.chmod(file.stat().st_mode & 0o700)
    atomic.replace_file(file, draft.data, like=file)
    return kept


def _earlier_file(inspection: Inspection) -> bytes | None:
    """The file as it was before kmsplugin, unless there is no other provider to keep, or it has been kept already."""
    place, before = kept_file(inspection.file), stages.without_kmsplugin(inspection.rules, inspection.socket)
    providers = [each for rule in before for each in rule.providers if each != document.IDENTITY]
    if inspection.current.file and before == inspection.rules:
        return inspection.current.file.path.read_bytes() if providers else None
    saved = [each for rule in document.read(place) for each in rule.providers] if place.exists() else []
    unsaved = stages.has_old_providers(inspection.rules, inspection.socket) and any(
        each not in saved for each in providers
    )
    return document.dump(before).encode() if unsaved else None


def write_drop_in(distribution: Distribution, inspection: Inspection) -> None:
    data = distribution.drop_in_text(inspection.file, inspection.request.daemon).encode()
    if not distribution.drop_in.exists() or distribution.drop_in.read_bytes() != data:
        atomic.write_file(distribution.drop_in, data)
        tell(f"Wrote {distribution.drop_in}.")


def new_manifest(settings: ApiserverSettings, change: FlagChanges) -> bytes | None:
    """None where the operator must make the change."""
    path = settings.files[0] if settings.maker == "kubeadm" else None
    return manifest_edit.edited(path.read_bytes(), path, change) if path else None


def differences(inspection: Inspection, step: Action | None) -> Iterator[str]:
    """What this step and the later ones would change. No key is shown, and none of a manifest's other lines."""
    if isinstance(step, Restart):
        settings = inspection.settings
        if distribution := distribution_of(settings):
            yield _diff(
                str(distribution.drop_in), "", distribution.drop_in_text(inspection.file, inspection.request.daemon), 0
            )
        elif (manifest := new_manifest(settings, step.change)) is None:
            yield f"You would have to {instructions_for(settings, step.change, inspection.request.daemon)}"
        else:
            yield _diff(
                settings.source, settings.files[0].read_text("utf-8"), manifest.decode().replace("\r\n", "\n"), 0
            )
            if before := kubeadm.ClusterConfiguration.read(inspection.survey.kube):
                after = before.with_flags(flags_to_keep(parse_manifest(manifest, Path()), inspection.request.daemon))
                yield _diff(kubeadm.NAME, goyaml.dump(before.document), goyaml.dump(after.document), 0)
    first = step.file if isinstance(step, ReplaceFile | Restart | PrepareToJoin) else None
    rules, stage = inspection.rules, inspection.state.stage
    for draft in inspection.state.stage_files[inspection.state.stage_files.index(first) if first else 0 :]:
        if (reached := inspection.state.goal.stage_of(draft.here.rules)) > stage:
            yield _diff(
                f"{inspection.file}, stage {reached}", stages.without_keys(rules), stages.without_keys(draft.rules), 99
            )
            rules, stage = draft.rules, reached


def _keep(data: bytes, place: Path) -> Path:
    """A different file in that place is moved on, never overwritten: it may hold the only copy of a key."""
    if place.exists() and place.read_bytes() != data:
        names = (place.with_name(f"{place.name}.{number}") for number in itertools.count(1))
        place.rename(next(name for name in names if not name.exists()))
    atomic.write_file(place, data)
    return place


def _diff(title: str, before: str, after: str, context: int) -> str:
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=context, lineterm=""))[2:]
    return "\n".join([f"=== {title}", *(line for line in lines if not line.startswith("@@"))]) if lines else ""
