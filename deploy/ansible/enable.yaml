# Installs kmsplugin, shares the keyring, and turns encryption on. It can be run again at any time.
#
#   ansible-playbook -i INVENTORY enable.yaml -e kmsplugin_package=FILE
#
# kmsplugin_package  The .deb or .rpm. Leave it out if kmsplugin is installed.
# kmsplugin_config   A config.toml for every node. For Vault or an HSM, make the key and the credentials first.
# kmsplugin_tpm      true seals each new keyring to its node's TPM. The config must give recovery_public_key.
# kmsplugin_recovery_dir  The controller's folder for a new keyring's recovery key. Default: your home folder.
# kmsplugin_flags    Further flags for `kmsplugin enable`, such as "--resource configmaps".
- name: Turn encryption on
  hosts: control_plane
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars:
    ansible_pipelining: true
  tasks:
    - ansible.builtin.import_tasks: tasks/guard.yaml
      tags: always

    - name: Install
      tags: install
      when: kmsplugin_package is defined
      vars:
        copied: /root/{{ kmsplugin_package | basename }}
      block:
        - name: Copy the package
          ansible.builtin.copy: {src: "{{ kmsplugin_package }}", dest: "{{ copied }}", mode: "644"}

        - name: Install it, on one node at a time
          ansible.builtin.command:
            argv: ["{{ 'apt-get' if copied is search('[.]deb$') else 'dnf' }}", install, --quiet, -y, "{{ copied }}"]
          environment: {DEBIAN_FRONTEND: noninteractive, LC_ALL: C}
          throttle: 1
          register: installed
          changed_when: installed.stdout is search('Setting up kmsplugin|Complete!') and 'Nothing to do' not in installed.stdout

        - name: Pass on what it said about the daemon
          ansible.builtin.debug:
            msg: "{{ (installed.stdout_lines + installed.stderr_lines) | select('match', 'kmsplugin: ') | list }}"

    - name: Give a config to a node that has none
      tags: install
      when: kmsplugin_config is defined
      # Changing the config of a node that is in use is what migrate.yaml does.
      ansible.builtin.copy:
        {src: "{{ kmsplugin_config }}", dest: /etc/kmsplugin/config.toml, group: kmsplugin, mode: "640", force: false}

    - ansible.builtin.import_tasks: tasks/keyring.yaml
      tags: keyring

    - name: Enable, until the whole cluster is done
      ansible.builtin.command: kmsplugin enable {{ kmsplugin_flags | default('') }}
      register: enabled
      # 3 means that another node must go first.
      until: enabled.rc != 3
      retries: 5
      delay: 10
      changed_when: "'Stage' in enabled.stderr or enabled.attempts | default(1) > 1"
