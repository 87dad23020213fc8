"""Says what a file in a member's folder is that the member does not use, and how to be rid of it without harm."""

import shlex
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from kmsplugin.tool.finding import Finding
from kmsplugin.tool.node import processes
from kmsplugin.tool.node.etcd_members import is_locked, same_file
from kmsplugin.tool.snapshot import archive, bolt

# What etcd itself leaves behind, by the pattern of its name.
_LEFT_BY_ETCD = {
    "*.snap.db": "a database that the leader once sent to this member",
    "db.tmp.*": "the rest of a defragmentation that was interrupted",
    "*.broken": "a file that etcd has set aside as damaged",
    "*.wal": "a write-ahead log that this member does not write",
}
_HEAD = 128 << 10


def judge_strays(strays: Mapping[Path, Path], with_old_values: Collection[Path]) -> Iterator[Finding]:
    """`strays` gives the member's folder that each file is in. None of them is ever taken to be clean."""
    groups: dict[Path, list[Path]] = {}
    for path, top in strays.items():
        groups.setdefault(_other_member(path, top) or path, []).append(path)
    open_files = list(processes.open_files()) if strays else []
    for place, files in groups.items():
        holders = (each.pid for each in open_files for file in files if same_file(each.descriptor, file))
        holder = next((f"process {pid}" for pid in holders), "a process" if any(map(is_locked, files)) else "")
        what, fix = _of_folder(place, holder) if place.is_dir() else _of_file(place, holder)
        if any(file in with_old_values for file in files):
            yield Finding("failed", "file", f"{place} is {what}, and holds old values", fix)
        else:
            yield Finding("unproven", "file", f"{place} is {what}, and may hold old values that no search can see", fix)


def _other_member(path: Path, top: Path) -> Path | None:
    """The folder below `top` that is a member's own, or a renamed copy of its `member`, if the file is in one."""
    below = [folder for folder in reversed(path.parents) if top in folder.parents and folder != top / "member"]
    return next((each for each in below if (each / "member/snap").is_dir() or (each / "snap/db").is_file()), None)


def _of_folder(folder: Path, holder: str) -> tuple[str, str]:
    if holder:
        fix = "leave it where it is, and run this command with that folder as --data-dir, and that member as --etcd"
        return f"the folder of a member that {holder} is running", fix
    fix = f"if no member is to start from it again, move it to where you keep backups: `{_move(folder)}`"
    return "the folder of a member that is not running, as a restore or an upgrade leaves one", fix


def _of_file(path: Path, holder: str) -> tuple[str, str]:
    etcds_own = next((text for pattern, text in _LEFT_BY_ETCD.items() if path.match(pattern)), None)
    what = etcds_own or _by_content(path)
    if holder:
        return f"{what}, which {holder} has open", "leave it until that process is done, and run this command again"
    fix = f"move it to where you keep backups: `{_move(path)}`"
    # shred would also destroy the file under its other names.
    if etcds_own is None and path.stat().st_nlink == 1:
        fix += f". If nothing needs it, run `{shlex.join(['shred', '--remove', str(path)])}` instead"
    return what, fix


def _by_content(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if archive.is_packed(head):
        return "a compressed file or an archive, such as a backup"
    if bolt.declared_size(head) is not None:
        return "a snapshot or a copy of a database"
    return "a file that is not etcd's"


def _move(path: Path) -> str:
    return shlex.join(["mv", "--backup=numbered", str(path), "BACKUP_FOLDER/"])
