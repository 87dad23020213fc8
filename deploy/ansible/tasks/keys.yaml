# Included by the playbooks. Sets each host's `backend` to its writing backend, as `kmsplugin key list` shows it.
- name: List the keys
  ansible.builtin.command: kmsplugin key list --json
  register: listing
  changed_when: false
  failed_when: >-
    '"backends"' not in listing.stdout or
    (listing.rc != 0 and (listing.stdout | from_json).backends[0].cause is not match('cannot read keyring .*: No such file'))

- name: Note them
  ansible.builtin.set_fact:
    backend: "{{ (listing.stdout | from_json).backends[0] }}"
