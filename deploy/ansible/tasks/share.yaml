# Included by the playbooks. Gives the keyring of the host `holder` to all the others.
# With pipelining, the keys are only ever in memory and in pipes.
- name: Export the keyring
  ansible.builtin.command: kmsplugin key export
  when: inventory_hostname == holder
  register: exported
  changed_when: false
  failed_when: false
  no_log: true

- name: Import it
  ansible.builtin.command:
    cmd: kmsplugin key import --json {{ '--tpm' if kmsplugin_tpm | default(false) | bool else '' }}
    stdin: "{{ hostvars[holder].exported.stdout | string }}"
  when: inventory_hostname != holder and hostvars[holder].exported.rc == 0
  register: imported
  changed_when: imported.rc == 0 and (imported.stdout | from_json).added | length > 0
  failed_when: false
  no_log: true

- name: Say why that failed, since no_log hides it
  ansible.builtin.fail:
    msg: "{{ exported.stderr if inventory_hostname == holder else imported.stdout or imported.stderr }}"
  when: (exported if inventory_hostname == holder else imported).rc | default(0) != 0
