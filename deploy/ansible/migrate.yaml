# Moves every node to another config, and every object under its first backend. It can be run again at any time.
#
#   ansible-playbook -i INVENTORY migrate.yaml -e kmsplugin_config=FILE
#
# kmsplugin_config  The config.toml to end up with. For Vault or an HSM, make the key and the credentials first. A local
#                   keyring that no node has yet is made, and copied to every node.
# kmsplugin_tpm     true seals each new keyring to its node's TPM. The config must give recovery_public_key.
# kmsplugin_recovery_dir  The controller's folder for a new keyring's recovery key. Default: your home folder.
# kmsplugin_flags   Further flags for `kmsplugin migrate`. A file that they name must be on every node already.
- name: Move to another config
  hosts: control_plane
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars:
    ansible_pipelining: true
    next_config: /etc/kmsplugin/next.toml
  tasks:
    - ansible.builtin.import_tasks: tasks/guard.yaml

    - name: Put the new config beside today's
      ansible.builtin.copy: {src: "{{ kmsplugin_config }}", dest: "{{ next_config }}", mode: "600"}

    - name: Share the new config's keyring, if it has one
      environment: {KMSPLUGIN_CONFIG: "{{ next_config }}"}
      ansible.builtin.import_tasks: tasks/keyring.yaml

    - name: Migrate, until the whole cluster is done
      ansible.builtin.command: kmsplugin migrate --to {{ next_config }} {{ kmsplugin_flags | default('') }}
      register: migrated
      # 3 means that another node must go first.
      until: migrated.rc != 3
      retries: 5
      delay: 10
      changed_when: "'Stage' in migrated.stderr or migrated.attempts | default(1) > 1"
