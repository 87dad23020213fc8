"""Waits for this node's apiserver to load a file or to restart, and puts its manifest back if it does not return."""

from collections.abc import Callable

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.actions.engine import Stopped
from kmsplugin.tool.actions.providers.inspection import Inspection
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.checks.verdicts import objects, visibility
from kmsplugin.tool.etcd.resources import EVERYTHING, Selection
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.node.find import Node
from kmsplugin.tool.node.manifest import parse_manifest
from kmsplugin.tool.node.manifest_edit import PendingManifest
from kmsplugin.tool.node.processes import exact_start
from kmsplugin.tool.progress import wait_while

_SHORTEST_RESTART = 60.0


def await_file(inspect: Callable[[], Inspection], timeout: float) -> None:
    def obstacles() -> list[str]:
        inspection = inspect()
        if inspection.state.facts.local is None:
            return ["this node's apiserver is not answering"]
        if inspection.state.loaded:
            return []
        return [f"this node's apiserver has not loaded {inspection.file} yet; it checks the file once a minute"]

    try:
        wait_while(obstacles, timeout, pause=3)
    except KmsError as error:
        fix = "run this command again; if that does not help, read the apiserver's log before anything restarts it"
        raise Stopped([Finding("unproven", "seen", str(error), fix)]) from None


def await_restart(inspect: Callable[[], Inspection], before: Inspection, timeout: float) -> None:
    pending = before.pending_manifest()
    assert pending
    began = pending.began or 0

    def obstacles() -> list[str]:
        try:
            local = inspect().state.facts.local
        except KmsError as error:
            return [str(error)]
        if local is None or exact_start(local.started or 0) < began - 0.05:
            return ["the kubelet has not restarted this node's apiserver yet"]
        if local.ready:
            return []
        return [visibility.unhealthy(local) if local.kms_problem else "the apiserver is not ready yet"]

    try:
        wait_while(obstacles, max(timeout, _SHORTEST_RESTART), pause=3)
    except KmsError as error:
        raise KmsError(f"{error}. {_go_back(before, pending)}") from None
    pending.accept()


def _go_back(inspection: Inspection, pending: PendingManifest) -> str:
    """An apiserver that never became ready may still have stored objects under the new file."""
    stays = f"The new manifest stays, and the old one is {pending.copy}"
    node = Node(parse_manifest(pending.copy.read_bytes(), pending.copy), None)
    old = NodeSetup.gather(None, node, inspection.request.daemon, inspection.current.key_source)
    try:
        facts = Facts(old.here, api_problem="it has not come back")
        facts = inspection.survey.scan(facts, old, Selection((EVERYTHING,)), old.opener())
    except KmsError as error:
        return f"{stays}: etcd did not show whether going back is safe: {error}"
    if stranded := [finding for _, finding in objects.stranded(facts)]:
        return f"{stays}. Going back is not safe: {stranded[0].message}"
    pending.undo()
    return f"Put {pending.manifest} back as it was. The kubelet's and the apiserver's logs give the cause"
