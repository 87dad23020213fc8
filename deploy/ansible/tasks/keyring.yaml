# Included by enable.yaml and migrate.yaml.
- name: Share a local keyring
  vars:
    holders: "{{ ansible_play_hosts | map('extract', hostvars) | rejectattr('backend.cause') | map(attribute='inventory_hostname') | list }}"
    holder: "{{ (holders + ansible_play_hosts) | first }}"
  block:
    - ansible.builtin.import_tasks: keys.yaml

    - name: Make the first key, if no node has one
      ansible.builtin.command: kmsplugin key init {{ '--tpm' if kmsplugin_tpm | default(false) | bool else '' }}
      when: holders | length == 0 and inventory_hostname == holder

    - ansible.builtin.import_tasks: recovery-key.yaml
      when: backend.name == 'local'

    - ansible.builtin.import_tasks: share.yaml
      when: backend.name == 'local'
