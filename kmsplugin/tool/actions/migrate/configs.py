"""The daemon's config at each stage of a migration, and the files that hold it."""

import contextlib
import itertools
import os
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from kmsplugin.daemon import atomic, files
from kmsplugin.daemon.config import load
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.config.schema import Config
from kmsplugin.daemon.errors import ConfigError

_DEFAULTS = b'[[backend]]\ntype = "local"\n'
_TRIAL_HEADER = "# `kmsplugin migrate` wrote this file for the daemon to try, and deletes it again.\n"
_HEADER = "# `kmsplugin migrate` wrote this file, and replaces it at its next stage. Do not edit it.\n"


@dataclass(frozen=True)
class ConfigText:
    """A config's bytes, and what they would mean as the daemon's file."""

    data: bytes
    text: str
    document: dict[str, Any]
    config: Config

    @property
    def backends(self) -> list[dict[str, Any]]:
        return list(self.document.get("backend", [{"type": "local"}]))

    def same_keys_as(self, other: "ConfigText") -> bool:
        ours, theirs = ((each.backend, each.key_hierarchy, each.recovery) for each in (self.config, other.config))
        return ours == theirs


class ConfigFiles:
    """The daemon's config file, the one that it is to become, and the copy that is kept of the old one."""

    def __init__(self, source: ConfigSource, to: Path | None) -> None:
        """With no `to`, the goal is that of an unfinished migration, or else today's config."""
        self.path, self._next = source.path or load.DEFAULT_PATH, source.next_path
        self._on_defaults = source.path is None
        if to is not None and to.is_fifo():
            raise ConfigError(
                "--to cannot take a pipe, since a run that is interrupted goes on from that file",
                "write the config to a file, and name that",
            )
        if to is not None and to.resolve() == self.path.resolve():
            to = None
        self.goal_path = to or self.current().config.migrating_to
        self.goal = self._read(self.goal_path) if self.goal_path else self.current()
        if self.goal.config.migrating_to:
            raise ConfigError(f"{self.goal_path} sets migrating_to, which only `kmsplugin migrate` may do")
        if self.goal_path and ConfigSource(self.goal_path).load().backend != self.goal.config.backend:
            raise ConfigError(
                f"{self.goal_path} has relative paths, which would mean other files in {self.path.parent}",
                "make them absolute",
            )
        if not self.goal.config.address.is_at(self.current().config.address):
            raise ConfigError(f"{self.goal_path} moves the socket, where the apiserver looks", "keep today's `socket`")

    def current(self) -> ConfigText:
        return (
            self._parse(_DEFAULTS, _DEFAULTS.decode())
            if self._on_defaults and not self.path.exists()
            else self._read(self.path)
        )

    def reading(self, known: Collection[int]) -> ConfigText:
        """Stage 1: today's config, with the goal's backends last. `known` are those whose keys it has already."""
        now = self.current()
        pairs = enumerate(zip(self.goal.backends, self.goal.config.backend, strict=True))
        added = [table for at, (table, backend) in pairs if at not in known and backend not in now.config.backend]
        return self._between(now, [*now.backends, *added])

    def writing(self, left_out: Collection[int]) -> ConfigText:
        """Stage 2: the goal, with today's backends last, but for those that are `left_out`."""
        now = self.current()
        pairs = enumerate(zip(now.backends, now.config.backend, strict=True))
        old = [
            table for at, (table, backend) in pairs if at not in left_out and backend not in self.goal.config.backend
        ]
        # What vault-kubernetes-kms wrote must stay readable until it has been rewritten.
        plain = {now.backends[at]["key"] for at in left_out if now.backends[at].get("read_plain_transit")}
        new = [
            table | {"read_plain_transit": True} if table["type"] == "vault" and table["key"] in plain else table
            for table in self.goal.backends
        ]
        return self._between(self.goal, [*new, *old])

    def install(self, text: ConfigText) -> Path | None:
        """Replaces the daemon's config. If that is from before the migration, it first keeps it, and returns where."""
        now = self.current()
        kept = None if now.config.migrating_to else self._place_to_keep(now)
        if kept and not kept.exists():
            self._write(kept, now.data)
        self._write(self.path.resolve(), text.data)
        return kept

    def put_back(self, text: ConfigText) -> None:
        self._write(self.path.resolve(), text.data)

    @property
    def is_offered(self) -> bool:
        """Whether the goal is where the daemon looks for a config to try, because the user has put it there."""
        return self._next.is_file() and self._next.read_bytes() == self.goal.data

    @contextlib.contextmanager
    def offered(self) -> Iterator[None]:
        """Puts the goal where the daemon looks for a config to try. A file of the user's is left as it is."""
        if self.is_offered:
            yield
            return
        if os.path.lexists(self._next) and not self._next.read_bytes().startswith(_TRIAL_HEADER.encode()):
            raise ConfigError(
                f"{self._next} is not the config to migrate to, and the daemon tries a new config only under that name",
                "rename that file, or name it with --to",
            )
        try:
            self._write(self._next, (_TRIAL_HEADER + self.goal.text).encode())
            yield
        finally:
            self._next.unlink(missing_ok=True)

    def _place_to_keep(self, old: ConfigText) -> Path:
        """No copy is written over: it may say where the keys of old backups are, or be the goal of this migration."""
        first = f"{self.path}.before-migrate"
        names = (Path(f"{first}.{number}" if number else first) for number in itertools.count())
        return next(name for name in names if not name.exists() or name.read_bytes() == old.data)

    def _between(self, settings: ConfigText, backends: list[dict[str, Any]]) -> ConfigText:
        # The longer grace counts, since the daemon's memory may hold the last copy of a DEK.
        longer = max(self.current(), self.goal, key=lambda each: each.config.outage_grace)
        document = settings.document | {
            "outage_grace": longer.document.get("outage_grace", "1h"),
            "migrating_to": os.path.abspath(self.goal_path or self._place_to_keep(self.goal)),  # noqa: PTH100
            "backend": backends,
        }
        text = _HEADER + tomli_w.dumps(document)
        return self._parse(text.encode(), text)

    def _read(self, path: Path) -> ConfigText:
        ConfigSource(path).load()  # So that a mistake is reported under this file's name.
        return self._parse(path.read_bytes(), files.read_text(path, "config", ConfigError))

    def _parse(self, data: bytes, text: str) -> ConfigText:
        return ConfigText(data, text, tomllib.loads(text), load.parse(text, self.path))

    def _write(self, path: Path, data: bytes) -> None:
        if self.path.exists():
            atomic.replace_file(path, data, like=self.path)
        else:
            atomic.write_file(path, data, 0o644)
