"""Remembers the key ids that the apiserver asked for in vain. Each means that its reads are failing."""

from collections.abc import Callable

from kmsplugin.core.formats.envelope import WrappedDek

REMEMBERED_SECONDS = 15 * 60
_MOST = 8


class MissingKeys:
    """The last few such ids, each until its key arrives or nobody has asked for it for a while."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._asked: dict[str, tuple[float, WrappedDek]] = {}

    def note(self, wrapped: WrappedDek) -> None:
        self._asked.pop(wrapped.key_id, None)
        self._asked[wrapped.key_id] = self._clock(), wrapped
        if len(self._asked) > _MOST:
            del self._asked[next(iter(self._asked))]

    def recent(self, has_key: Callable[[WrappedDek], bool]) -> tuple[str, ...]:
        self._asked = {
            key_id: (when, wrapped)
            for key_id, (when, wrapped) in self._asked.items()
            if self._clock() - when < REMEMBERED_SECONDS and not has_key(wrapped)
        }
        return tuple(key_id[:1024] for key_id in self._asked)
