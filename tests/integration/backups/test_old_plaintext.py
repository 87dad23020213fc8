"""`snapshot verify` does not call a backup encrypted while a plain search finds a Secret in it."""

import pytest

from tests.harness.processes import wait_until

CONTENT = b"the-plain-content"


@pytest.mark.parametrize("start", [b"k8s\0", b"{", b"\xd9\xd9\xf7"], ids=["protobuf", "JSON", "CBOR"])
def test_plaintext_counts_in_old_revisions_and_in_free_pages_until_etcd_is_defragmented(daemon, etcd, folder, start):
    keys = [f"/registry/secrets/a/s{number}" for number in range(40)]
    for key in keys:
        etcd.put(key, start + CONTENT * 100)
    wrapped = daemon.encrypt()
    for key in keys:
        etcd.store(key, wrapped)

    def verified():
        etcd.ctl("snapshot", "save", backup := folder / "backup.db")
        rows, said = daemon.json("snapshot", "verify", backup)["plaintext"], daemon.run("snapshot", "verify", backup)
        assert ("NOT FULLY ENCRYPTED" in said.stdout) == ("OK" not in said.stdout) == (CONTENT in backup.read_bytes())
        return [(row["old_revisions"], row["leftovers"] > 0) for row in rows]

    assert verified()[0][0] == 40
    etcd.compact()
    wait_until(lambda: verified() == [(0, True)])
    etcd.ctl("defrag")
    assert verified() == []
