# Prometheus rules, for one cluster's daemons scraped as job="kmsplugin".
groups:
  - name: kmsplugin
    rules:
      - alert: KmspluginDown
        expr: up{job="kmsplugin"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Do not restart its apiserver; run `kmsplugin doctor`."
      - alert: KmspluginFailed
        expr: kmsplugin_state{state="failed"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has failed, or has its keys only in memory. Restart nothing; `kmsplugin status` gives the cause."
      - alert: KmspluginGraceRunningOut
        expr: kmsplugin_grace_left_seconds < 1800
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.backend }} fails closed in {{ $value | humanizeDuration }}. Fix it, or raise outage_grace and reload."
      - alert: KmspluginCannotDecrypt
        expr: increase(kmsplugin_calls_total{method="Decrypt",code=~"NOT_FOUND|INVALID_ARGUMENT|INTERNAL"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} could not open a DEK. `kmsplugin check` names the objects."
      - alert: KmspluginKeyMissing
        expr: kmsplugin_missing_key_ids > 0
        labels: {severity: critical}
        annotations:
          summary: "The apiserver on {{ $labels.instance }} needs a key that this node lacks. `kmsplugin status` names it."
      - alert: KmspluginWouldNotRestart
        expr: kmsplugin_restart_problem == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The daemon on {{ $labels.instance }} may not work after a restart. Do not restart it; run `kmsplugin doctor`."
      - alert: KmspluginDegraded
        expr: kmsplugin_state{state="degraded"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A backend of {{ $labels.instance }} is failing. Do not restart the daemon: its memory is what serves."
      - alert: KmspluginNodesDisagree
        expr: count by (job) (count by (job, key_id) (kmsplugin_active_key_info)) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Nodes write under different key ids. Finish the rotation, or make their configs agree."
      - alert: KmspluginTokenExpiring
        # A token is renewed or replaced at half of its life, so one that is down to a quarter is stuck.
        expr: >-
          kmsplugin_credential_expiry_timestamp_seconds - time()
          < max_over_time((kmsplugin_credential_expiry_timestamp_seconds - time())[1d:5m]) / 4
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The token of {{ $labels.backend }} on {{ $labels.instance }} is running out. Replace it."
      - alert: KmspluginSecretIdRunningOut
        expr: kmsplugin_credential_running_out == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} will soon be unable to log in to {{ $labels.backend }}. Give it a new secret id."
      - alert: KmspluginWarns
        expr: kmsplugin_warnings > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "`kmsplugin status` on {{ $labels.instance }} shows a warning."
      - alert: KmspluginKeyOld
        expr: kmsplugin_active_key_age_seconds > 90 * 86400
        labels: {severity: info}
        annotations:
          summary: "The active key is over 90 days old. Run `kmsplugin rotate-keys`."
      - alert: KmspluginKeyOverdue
        # The timer's 90 days, and a week in which it should have succeeded.
        expr: kmsplugin_active_key_age_seconds > 97 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The key of {{ $labels.instance }} is a week overdue. See `journalctl -u kmsplugin-rotate`."
  # From `kmsplugin check --metrics-file`, which kmsplugin-check.timer runs, through node_exporter.
  - name: kmsplugin-check
    rules:
      - alert: KmspluginObjectsUnreadable
        expr: kmsplugin_check_objects{state="unopenable"} > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot decrypt some stored objects. Restart nothing; run `kmsplugin doctor`."
      - alert: KmspluginPlaintextStored
        expr: kmsplugin_check_objects{state="plaintext"} > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "Objects that should be encrypted are in plaintext. `kmsplugin check` on {{ $labels.instance }} names them."
      - alert: KmspluginCheckFailing
        # Two runs in a row, since one may fall in a rotation or a reboot.
        expr: kmsplugin_check_ok == 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "`kmsplugin check` does not pass on {{ $labels.instance }}. See `journalctl -u kmsplugin-check`."
      - alert: KmspluginCheckStale
        expr: time() - kmsplugin_check_timestamp_seconds > 3 * 3600
        labels: {severity: warning}
        annotations:
          summary: "`kmsplugin check` has not run on {{ $labels.instance }} for three hours. See `systemctl status kmsplugin-check.timer`."
