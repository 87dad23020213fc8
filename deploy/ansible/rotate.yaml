# Rotates a local keyring on every node, and rewrites what is stored. If it was cut short, it goes on with the same key.
#
#   ansible-playbook -i INVENTORY rotate.yaml
#
# If there is no recovery key, back up the keyring afterwards.
- name: Rotate the keyring
  hosts: control_plane
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars:
    ansible_pipelining: true
    nodes: "{{ ansible_play_hosts | map('extract', hostvars) | list }}"
    highest: "{{ nodes | map(attribute='newest') | map('int') | max }}"
    under_way: "{{ nodes | map(attribute='active') | map('int') | min < highest | int }}"
    version: "{{ highest | int + (0 if under_way | bool else 1) }}"
    holder: "{{ (nodes | sort(attribute='newest', reverse=true) | first).inventory_hostname }}"
  tasks:
    - ansible.builtin.import_tasks: tasks/guard.yaml
    - ansible.builtin.import_tasks: tasks/keys.yaml

    - name: Refuse any other backend
      ansible.builtin.assert:
        quiet: true
        that: backend.name == 'local' and backend.cause == ''
        fail_msg: This node has no local keyring. For Vault or an HSM, run `kmsplugin rotate-keys --all` on one node.

    - name: Note the versions
      ansible.builtin.set_fact:
        newest: "{{ backend['keys'] | map(attribute='version') | max }}"
        active: "{{ (backend['keys'] | selectattr('active') | first).version }}"

    - name: Add a key that only reads
      ansible.builtin.command: kmsplugin key rotate --stage
      when: inventory_hostname == holder and not under_way | bool

    - ansible.builtin.import_tasks: tasks/share.yaml
    - ansible.builtin.import_tasks: tasks/check.yaml

    - name: Have it write
      ansible.builtin.command: kmsplugin key activate {{ version }}
      when: active | int != version | int

    - name: Rewrite what is stored
      ansible.builtin.command: kmsplugin reencrypt --all
      run_once: true

    - ansible.builtin.import_tasks: tasks/check.yaml

    - name: Require that all is under the new key
      ansible.builtin.assert:
        quiet: true
        that: proof.rc == 0
        fail_msg: "{{ proof.stdout }}"
