# Included by keyring.yaml. Moves the recovery key that `key init` has made from the node to the controller.
- name: Move the recovery key off the node
  when: inventory_hostname == holder
  vars:
    on_node: "{{ backend.keyring | splitext | first }}.recovery.pem"
  block:
    - name: Look for a recovery key
      ansible.builtin.stat: {path: "{{ on_node }}", checksum_algorithm: sha256}
      register: made

    - name: Save it, and only then delete it
      when: made.stat.exists
      vars:
        # Each key gets a name of its own, so that none is written over.
        saved: "{{ kmsplugin_recovery_dir | default(lookup('env', 'HOME')) }}/kmsplugin-recovery-{{ made.stat.checksum[:8] }}.pem"
      block:
        - name: Read it
          ansible.builtin.slurp: {src: "{{ on_node }}"}
          register: private_key
          no_log: true

        - name: Write it on the controller
          ansible.builtin.command:
            argv: [sh, -ec, 'umask 077; base64 --decode >"$0"; sync', "{{ saved }}"]
            stdin: "{{ private_key.content }}"
          delegate_to: localhost
          become: false
          no_log: true

        - name: Delete it from the node
          ansible.builtin.command:
            argv: [shred, --remove, "{{ on_node }}"]

        - name: Say where it is
          ansible.builtin.debug:
            msg: "{{ saved }} opens every later backup. Move it to a safe place, apart from your etcd backups."
