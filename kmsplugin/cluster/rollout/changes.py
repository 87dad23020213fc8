"""Writes a rollout's files, or in a dry run shows how they would differ."""

import difflib
import itertools
from collections.abc import Iterator
from pathlib import Path

from kmsplugin import files, goyaml
from kmsplugin.cluster.api import kubeadm
from kmsplugin.cluster.encryption import stages
from kmsplugin.cluster.encryption.document import holds_keys
from kmsplugin.cluster.node import manifest_edit
from kmsplugin.cluster.node.manifest import parse_manifest
from kmsplugin.cluster.node.settings import Settings
from kmsplugin.cluster.node.wiring import Wiring, as_it_stands, by_hand
from kmsplugin.cluster.rollout.steps import Restart, Step, Swap
from kmsplugin.cluster.rollout.view import Draft, View, kept_file


def write_file(view: View, draft: Draft) -> Path | None:
    """Returns where the old file was kept, if it had providers that the new one lacks, or was not ours to replace."""
    file, kept = view.file.resolve(), None
    if not file.exists():
        files.write_private(file, draft.data)
        return None
    if view.current.file is None or not file.samefile(view.current.file.path):
        kept = _keep(file, file.with_name(f"{file.name}.unused")) if file.read_bytes() != draft.data else None
    elif stages.has_old_providers(view.rules, view.socket) and view.goal.enabling:
        kept = None if stages.has_old_providers(draft.rules, view.socket) else _keep(file, kept_file(view.file))
    if holds_keys(draft.rules) and not holds_keys(view.rules):
        file.chmod(file.stat().st_mode & 0o700)
    files.replace_file(file, draft.data, like=file)
    return kept


def new_manifest(settings: Settings, wiring: Wiring) -> bytes | None:
    """None where the operator must make the change."""
    path = settings.files[0] if settings.maker == "kubeadm" else None
    return manifest_edit.edited(path.read_bytes(), path, wiring) if path else None


def differences(view: View, settings: Settings | None, step: Step | None) -> Iterator[str]:
    """What this step and the later ones would change. No key is shown, and none of a manifest's other lines."""
    if settings and isinstance(step, Restart):
        if (manifest := new_manifest(settings, step.wiring)) is None:
            yield f"You would have to {by_hand(settings, step.wiring)}"
        else:
            yield _diff(settings.source, settings.files[0].read_text(), manifest.decode().replace("\r\n", "\n"), 0)
            if before := kubeadm.ClusterConfiguration.read(view.survey.kube):
                after = before.with_wiring(as_it_stands(parse_manifest(manifest, Path()), view.request.daemon))
                yield _diff(kubeadm.NAME, goyaml.dump(before.document), goyaml.dump(after.document), 0)
    first = step.draft if isinstance(step, Swap | Restart) else None
    rules, stage = view.rules, view.stage
    for draft in view.drafts[view.drafts.index(first) if first else 0 :]:
        if (reached := view.goal.stage_of(draft.setup.plan.rules)) > stage:
            yield _diff(
                f"{view.file}, stage {reached}", stages.without_keys(rules), stages.without_keys(draft.rules), 99
            )
            rules, stage = draft.rules, reached


def _keep(file: Path, place: Path) -> Path:
    """A different file in that place is moved on, never overwritten: it may hold the only copy of a key."""
    data = file.read_bytes()
    if place.exists() and place.read_bytes() != data:
        names = (place.with_name(f"{place.name}.{number}") for number in itertools.count(1))
        place.rename(next(name for name in names if not name.exists()))
    files.write_private(place, data)
    return place


def _diff(title: str, before: str, after: str, context: int) -> str:
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=context, lineterm=""))[2:]
    return "\n".join([f"=== {title}", *(line for line in lines if not line.startswith("@@"))]) if lines else ""
