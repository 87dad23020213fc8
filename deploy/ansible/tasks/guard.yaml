# Included by the playbooks that handle keys.
- name: Refuse a run that leaves nodes out, or that would let a key out of memory
  ansible.builtin.assert:
    quiet: true
    that:
      - ansible_play_hosts | sort == groups.control_plane | sort
      - not ansible_check_mode
      - ansible_pipelining | bool
      - not lookup('config', 'DEFAULT_KEEP_REMOTE_FILES')
      - not lookup('config', 'DEFAULT_DEBUG')
      - ansible_become_method | default(lookup('config', 'DEFAULT_BECOME_METHOD')) != 'su'
    fail_msg: >-
      Run this on every host of control_plane, without --check, with pipelining, which su cannot do,
      and without ANSIBLE_DEBUG and ANSIBLE_KEEP_REMOTE_FILES.
