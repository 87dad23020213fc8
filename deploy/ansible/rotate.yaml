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
  tasks:
    - name: Rotate, until the whole cluster is done
      ansible.builtin.command: kmsplugin rotate-keys
      register: rotated
      # 3 means that another node must go first.
      until: rotated.rc != 3
      retries: 5
      delay: 10
