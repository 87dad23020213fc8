"""Says which settings differ between two of the daemon's configs."""

import json
from collections.abc import Iterator

import msgspec

from kmsplugin.daemon.config.schema import Config, Duration

_MAY_HOLD_SECRETS = ("proxy", "init_args", "environment", "role_id")
_LONGEST_VALUE = 100


def changed_settings(before: Config, after: Config) -> list[str]:
    """One line for each. A setting that a file leaves out counts with its default."""
    old, new = (dict(_flattened("", msgspec.to_builtins(each, enc_hook=_as_text))) for each in (before, after))
    changed = (name for name in old | new if name != "migrating_to" and old.get(name) != new.get(name))
    return [f"{name}: {_shown(name, old.get(name))} -> {_shown(name, new.get(name))}" for name in changed]


def _as_text(value: object) -> str:
    return f"{value:g}s" if isinstance(value, Duration) else str(value)


def _flattened(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _flattened(f"{name}.{key}" if name else key, each)
    elif name == "backend" and isinstance(value, list | tuple):
        for at, each in enumerate(value):
            yield from _flattened(f"backend[{at}]", each)
    else:
        yield name, value


def _shown(name: str, value: object) -> str:
    if value is None:
        return "not set"
    if any(part in _MAY_HOLD_SECRETS for part in name.split(".")):
        return "HIDDEN"
    text = json.dumps(value)
    # The end of a long public key is its fingerprint.
    return text if len(text) <= _LONGEST_VALUE else f"{text[:30]}...{text[-30:]}"
