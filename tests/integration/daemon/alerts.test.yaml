rule_files: [../../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="kmsplugin",instance="down"}', values: 0x60}
      - {series: 'up{job="kmsplugin",instance="well"}', values: 1x60}
      - {series: 'kmsplugin_state{job="kmsplugin",instance="well",state="failed"}', values: 0x60}
      - {series: 'kmsplugin_state{job="kmsplugin",instance="shut",state="failed"}', values: 1x60}
      - {series: 'kmsplugin_state{job="kmsplugin",instance="outage",state="degraded"}', values: 1x60}
      - {series: 'kmsplugin_grace_left_seconds{job="kmsplugin",instance="outage"}', values: 3600-60x60}
      - {series: 'kmsplugin_calls_total{job="kmsplugin",instance="lost",method="Decrypt",code="NOT_FOUND"}', values: 0+1x60}
      - {series: 'kmsplugin_calls_total{job="kmsplugin",instance="well",method="Decrypt",code="OK"}', values: 0+1x60}
      - {series: 'kmsplugin_active_key_info{job="kmsplugin",instance="well",key_id="a"}', values: 1x60}
      - {series: 'kmsplugin_active_key_info{job="kmsplugin",instance="lost",key_id="b"}', values: 1x60}
      - {series: 'kmsplugin_active_key_age_seconds{job="kmsplugin",instance="old"}', values: 8000000x60}
      - {series: 'kmsplugin_active_key_age_seconds{job="kmsplugin",instance="overdue"}', values: 8400000x60}
      - {series: 'kmsplugin_missing_key_ids{job="kmsplugin",instance="lost"}', values: 1x60}
      - {series: 'kmsplugin_missing_key_ids{job="kmsplugin",instance="well"}', values: 0x60}
      - {series: 'kmsplugin_credential_running_out{job="kmsplugin",instance="old"}', values: 1x60}
      - {series: 'kmsplugin_credential_running_out{job="kmsplugin",instance="well"}', values: 0x60}
      - {series: 'kmsplugin_warnings{job="kmsplugin",instance="lost"}', values: 1x60}
      - {series: 'kmsplugin_credential_expiry_timestamp_seconds{job="kmsplugin",instance="old"}', values: 3600x60}
      - {series: 'kmsplugin_credential_expiry_timestamp_seconds{job="kmsplugin",instance="well"}', values: 600+60x60}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 55m
        exp_samples:
          - {labels: '{alertname="KmspluginSecretIdRunningOut",instance="old"}', value: 1}
          - {labels: '{alertname="KmspluginDown",instance="down"}', value: 1}
          - {labels: '{alertname="KmspluginFailed",instance="shut"}', value: 1}
          - {labels: '{alertname="KmspluginDegraded",instance="outage"}', value: 1}
          - {labels: '{alertname="KmspluginGraceRunningOut",instance="outage"}', value: 1}
          - {labels: '{alertname="KmspluginCannotDecrypt",instance="lost"}', value: 1}
          - {labels: '{alertname="KmspluginNodesDisagree"}', value: 1}
          - {labels: '{alertname="KmspluginKeyOld",instance="old"}', value: 1}
          - {labels: '{alertname="KmspluginKeyOld",instance="overdue"}', value: 1}
          - {labels: '{alertname="KmspluginKeyOverdue",instance="overdue"}', value: 1}
          - {labels: '{alertname="KmspluginWarns",instance="lost"}', value: 1}
          - {labels: '{alertname="KmspluginTokenExpiring",instance="old"}', value: 1}
          - {labels: '{alertname="KmspluginKeyMissing",instance="lost"}', value: 1}
  - interval: 2m
    input_series:
      - {series: 'kmsplugin_check_ok{instance="well"}', values: 1x150}
      - {series: 'kmsplugin_check_ok{instance="failing"}', values: 0x150}
      - {series: 'kmsplugin_check_timestamp_seconds{instance="well"}', values: 0+120x150}
      - {series: 'kmsplugin_check_timestamp_seconds{instance="stopped"}', values: 0x150}
      - {series: 'kmsplugin_check_objects{instance="well",state="old"}', values: 5x150}
      - {series: 'kmsplugin_check_objects{instance="well",state="plaintext"}', values: 0x150}
      - {series: 'kmsplugin_check_objects{instance="failing",state="plaintext"}', values: 1x150}
      - {series: 'kmsplugin_check_objects{instance="failing",state="unopenable"}', values: 1x150}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 4h
        exp_samples:
          - {labels: '{alertname="KmspluginCheckFailing",instance="failing"}', value: 1}
          - {labels: '{alertname="KmspluginPlaintextStored",instance="failing"}', value: 1}
          - {labels: '{alertname="KmspluginObjectsUnreadable",instance="failing"}', value: 1}
          - {labels: '{alertname="KmspluginCheckStale",instance="stopped"}', value: 1}
