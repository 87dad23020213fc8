# Included by rotate.yaml. The first round has each node record its keys, so only the second can pass.
# Objects under an old key do not stop it: a rotation that was cut short leaves some.
- name: Record which keys this node holds
  ansible.builtin.command: kmsplugin check
  changed_when: false
  failed_when: false

- name: Prove that every node opens every object, and holds every key that may write
  ansible.builtin.command: kmsplugin check --json
  register: proof
  changed_when: false
  failed_when: >-
    '"findings"' not in proof.stdout or
    (proof.stdout | from_json).findings | rejectattr('status', 'in', ['proven', 'warning'])
    | rejectattr('question', '==', 'encrypted') | list | length > 0
