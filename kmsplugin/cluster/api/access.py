"""What the flags say about reaching the Kubernetes API, and how that can fail."""

import os
from dataclasses import dataclass
from pathlib import Path

from kmsplugin.core.errors import KmsError


class Unreachable(KmsError):
    """No answer came from an apiserver."""


class Untrusted(Unreachable):
    """An apiserver's certificate does not match the kubeconfig's CA, or the name that we asked for."""


@dataclass(frozen=True)
class KubeAccess:
    kubeconfig: Path | None = None
    context: str | None = None
    qps: float = 0
    parallel: int = 16

    @property
    def in_environment(self) -> bool:
        """Whether kubectl would find a kubeconfig without a flag."""
        return bool(os.environ.get("KUBECONFIG")) or os.path.exists(Path.home() / ".kube/config")  # noqa: PTH110
