# promtool test rules tests/alerts/alerts_test.yaml
rule_files: [../../deploy/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: an offline disk, and not one that is away for a minute
    interval: 1m
    input_series:
      - {series: 'localpath_disk_state{node="n1", disk="/a", state="offline"}', values: 1x10}
      - {series: 'localpath_disk_state{node="n1", disk="/b", state="offline"}', values: 0 1 0x8}
      - {series: 'localpath_disk_state{node="n1", disk="/b", state="online"}', values: 1 0 1x8}
    alert_rule_test:
      - {alertname: LocalpathDiskOffline, eval_time: 1m, exp_alerts: []}
      - alertname: LocalpathDiskOffline
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, node: n1, disk: /a, state: offline}
            exp_annotations:
              summary: Disk /a on n1 is offline
              description: "Its volumes cannot be mounted. Run `localpath-csi disks` in that node's driver pod for the cause."
  - name: a nearly full disk
    interval: 1m
    input_series:
      - {series: 'localpath_disk_nearly_full{node="n1", disk="/a"}', values: 1x10}
      - {series: 'localpath_disk_nearly_full{node="n1", disk="/b"}', values: 0x10}
    alert_rule_test:
      - {alertname: LocalpathDiskNearlyFull, eval_time: 4m, exp_alerts: []}
      - alertname: LocalpathDiskNearlyFull
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, disk: /a}
            exp_annotations:
              summary: Disk /a on n1 has less than 10% free
              description: "Writes to its soft volumes fail once it is full. Free space there, or enlarge it."
  - name: a full disk
    interval: 1m
    input_series:
      - {series: 'localpath_disk_free_bytes{node="n1", disk="/a"}', values: 5 5 1x5}
      - {series: 'localpath_disk_size_bytes{node="n1", disk="/a"}', values: 100x7}
    alert_rule_test:
      - {alertname: LocalpathDiskFull, eval_time: 1m, exp_alerts: []}
      - alertname: LocalpathDiskFull
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, node: n1, disk: /a}
            exp_annotations:
              summary: Disk /a on n1 has less than 2% free
              description: "Writes to its soft volumes are about to fail. Free space there, or enlarge it."
  - name: a damaged record
    interval: 1m
    input_series:
      - {series: 'localpath_disk_damaged_records{node="n1", disk="/a"}', values: 2x10}
      - {series: 'localpath_disk_damaged_records{node="n1", disk="/b"}', values: 0x10}
    alert_rule_test:
      - {alertname: LocalpathRecordDamaged, eval_time: 4m, exp_alerts: []}
      - alertname: LocalpathRecordDamaged
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, node: n1, disk: /a}
            exp_annotations:
              summary: Disk /a on n1 has a damaged record
              description: "That volume keeps its data and cannot be mounted. `localpath-csi disks` in that node's driver pod names it."
  - name: a backlog that never empties
    interval: 1m
    input_series:
      - {series: 'localpath_disk_pending_purges{node="n1", disk="/a"}', values: 1x130}
      - {series: 'localpath_disk_pending_purges{node="n1", disk="/b"}', values: 9x60 0 9x68}
    alert_rule_test:
      - {alertname: LocalpathPurgeStuck, eval_time: 119m, exp_alerts: []}
      - alertname: LocalpathPurgeStuck
        eval_time: 125m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, disk: /a}
            exp_annotations:
              summary: Disk /a on n1 has been erasing deleted volumes for 2 hours
              description: "Their space is not free yet. The driver's log on that node names any failure."
  - name: a soft volume over its size
    interval: 1m
    input_series:
      - {series: 'localpath_volume_over_size{claim_namespace="shop", claim="db"}', values: 1x20}
      - {series: 'localpath_volume_over_size{claim_namespace="shop", claim="web"}', values: 0x20}
    alert_rule_test:
      - {alertname: LocalpathVolumeOverSize, eval_time: 14m, exp_alerts: []}
      - alertname: LocalpathVolumeOverSize
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, claim_namespace: shop, claim: db}
            exp_annotations:
              summary: Claim shop/db holds more than its size
              description: "It takes space from the other volumes on its disk. Delete files, or raise the claim's request."
  - name: a nearly full volume, and not a raw one, one of no size or one that is over its size
    interval: 1m
    input_series:
      - {series: 'localpath_volume_used_bytes{claim_namespace="shop", claim="db"}', values: 90x20}
      - {series: 'localpath_volume_size_bytes{claim_namespace="shop", claim="db"}', values: 100x20}
      - {series: 'localpath_volume_used_inodes{claim_namespace="shop", claim="db"}', values: 5x20}
      - {series: 'localpath_volume_over_size{claim_namespace="shop", claim="db"}', values: 0x20}
      - {series: 'localpath_volume_used_bytes{claim_namespace="shop", claim="half"}', values: 50x20}
      - {series: 'localpath_volume_size_bytes{claim_namespace="shop", claim="half"}', values: 100x20}
      - {series: 'localpath_volume_used_inodes{claim_namespace="shop", claim="half"}', values: 5x20}
      - {series: 'localpath_volume_over_size{claim_namespace="shop", claim="half"}', values: 0x20}
      - {series: 'localpath_volume_used_bytes{claim_namespace="shop", claim="raw"}', values: 100x20}
      - {series: 'localpath_volume_size_bytes{claim_namespace="shop", claim="raw"}', values: 100x20}
      - {series: 'localpath_volume_used_inodes{claim_namespace="shop", claim="raw"}', values: 0x20}
      - {series: 'localpath_volume_over_size{claim_namespace="shop", claim="raw"}', values: 0x20}
      - {series: 'localpath_volume_used_bytes{claim_namespace="shop", claim="sizeless"}', values: 90x20}
      - {series: 'localpath_volume_size_bytes{claim_namespace="shop", claim="sizeless"}', values: 0x20}
      - {series: 'localpath_volume_used_inodes{claim_namespace="shop", claim="sizeless"}', values: 5x20}
      - {series: 'localpath_volume_over_size{claim_namespace="shop", claim="sizeless"}', values: 0x20}
      - {series: 'localpath_volume_used_bytes{claim_namespace="shop", claim="over"}', values: 200x20}
      - {series: 'localpath_volume_size_bytes{claim_namespace="shop", claim="over"}', values: 100x20}
      - {series: 'localpath_volume_used_inodes{claim_namespace="shop", claim="over"}', values: 5x20}
      - {series: 'localpath_volume_over_size{claim_namespace="shop", claim="over"}', values: 1x20}
    alert_rule_test:
      - {alertname: LocalpathVolumeNearlyFull, eval_time: 14m, exp_alerts: []}
      - alertname: LocalpathVolumeNearlyFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, claim_namespace: shop, claim: db}
            exp_annotations:
              summary: Claim shop/db uses more than 85% of its size
              description: "If its size is hard, writes will soon fail. Delete files, or raise the claim's request."
  - name: lasting faults, and not a single one or a refusal
    interval: 1m
    input_series:
      - {series: 'localpath_calls_total{node="n1", method="CreateVolume", code="Internal"}', values: 0+1x20}
      - {series: 'localpath_calls_total{node="n1", method="DeleteVolume", code="Internal"}', values: 0 1x19}
      - {series: 'localpath_calls_total{node="n1", method="CreateVolume", code="ResourceExhausted"}', values: 0+9x20}
    alert_rule_test:
      - {alertname: LocalpathCallsFailing, eval_time: 9m, exp_alerts: []}
      - alertname: LocalpathCallsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, method: CreateVolume, code: Internal}
            exp_annotations:
              summary: CreateVolume keeps failing with Internal on n1
              description: "The driver's log there gives the cause of each failure."
  - name: one alert for a scraper that sees no claims
    interval: 1m
    input_series:
      - {series: 'localpath_claims_hidden{node="n1"}', values: 1x20}
      - {series: 'localpath_claims_hidden{node="n2"}', values: 1x20}
    alert_rule_test:
      - {alertname: LocalpathClaimsHidden, eval_time: 14m, exp_alerts: []}
      - alertname: LocalpathClaimsHidden
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Prometheus may not see the metrics of volumes, so their alerts cannot fire
              description: "Let its service account get the non-resource URL /metrics. docs/monitoring.md has the other ways."
  - name: a backup that is late, and not one that soon succeeds
    interval: 1m
    input_series:
      - {series: 'localpath_backup_late{node="n1", claim_namespace="ns", claim="a", persistentvolume="pv-a"}', values: 1x40}
      - {series: 'localpath_backup_late{node="n1", claim_namespace="ns", claim="b", persistentvolume="pv-b"}', values: 1x10 0x30}
    alert_rule_test:
      - {alertname: LocalpathBackupLate, eval_time: 14m, exp_alerts: []}
      - alertname: LocalpathBackupLate
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, node: n1, claim_namespace: ns, claim: a, persistentvolume: pv-a}
            exp_annotations:
              summary: Claim ns/a has missed its backup
              description: "What was written since its last good backup is on one disk only. The claim's events give the cause."
  - name: a backup that is failing, and not one that soon succeeds
    interval: 1m
    input_series:
      - {series: 'localpath_backup_failing{node="n1", claim_namespace="ns", claim="a", persistentvolume="pv-a"}', values: 1x40}
      - {series: 'localpath_backup_failing{node="n1", claim_namespace="ns", claim="b", persistentvolume="pv-b"}', values: 1x10 0x30}
    alert_rule_test:
      - {alertname: LocalpathBackupFailing, eval_time: 29m, exp_alerts: []}
      - alertname: LocalpathBackupFailing
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, claim_namespace: ns, claim: a, persistentvolume: pv-a}
            exp_annotations:
              summary: Claim ns/a cannot be backed up
              description: "Its last backup failed, its schedule is invalid, or another cluster owns its repository. The claim's events say which."
  - name: a snapshot that is late, and not one that soon succeeds
    interval: 1m
    input_series:
      - {series: 'localpath_snapshot_late{node="n1", claim_namespace="ns", claim="a", persistentvolume="pv-a"}', values: 1x40}
      - {series: 'localpath_snapshot_late{node="n1", claim_namespace="ns", claim="b", persistentvolume="pv-b"}', values: 1x10 0x30}
    alert_rule_test:
      - {alertname: LocalpathSnapshotLate, eval_time: 14m, exp_alerts: []}
      - alertname: LocalpathSnapshotLate
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, claim_namespace: ns, claim: a, persistentvolume: pv-a}
            exp_annotations:
              summary: Claim ns/a has missed its scheduled snapshot
              description: "It cannot be reverted to a recent state. The claim's events give the cause."
  - name: a snapshot that is failing, and not one that soon succeeds
    interval: 1m
    input_series:
      - {series: 'localpath_snapshot_failing{node="n1", claim_namespace="ns", claim="a", persistentvolume="pv-a"}', values: 1x40}
      - {series: 'localpath_snapshot_failing{node="n1", claim_namespace="ns", claim="b", persistentvolume="pv-b"}', values: 1x10 0x30}
    alert_rule_test:
      - {alertname: LocalpathSnapshotFailing, eval_time: 29m, exp_alerts: []}
      - alertname: LocalpathSnapshotFailing
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, claim_namespace: ns, claim: a, persistentvolume: pv-a}
            exp_annotations:
              summary: Claim ns/a cannot have its scheduled snapshots taken
              description: "Its last snapshot failed, or its schedule is invalid. The claim's events say which."
  - name: a standby that is late, and neither one that catches up nor a first copy
    interval: 1m
    input_series:
      - {series: 'localpath_standby_late{node="n1", claim_namespace="ns", claim="a"}', values: 1x10}
      - {series: 'localpath_standby_whole{node="n1", claim_namespace="ns", claim="a"}', values: 1x10}
      - {series: 'localpath_standby_late{node="n1", claim_namespace="ns", claim="b"}', values: 1x2 0x8}
      - {series: 'localpath_standby_whole{node="n1", claim_namespace="ns", claim="b"}', values: 1x10}
      - {series: 'localpath_standby_late{node="n1", claim_namespace="ns", claim="c"}', values: 1x10}
      - {series: 'localpath_standby_whole{node="n1", claim_namespace="ns", claim="c"}', values: 0x10}
    alert_rule_test:
      - {alertname: LocalpathStandbyLate, eval_time: 4m, exp_alerts: []}
      - alertname: LocalpathStandbyLate
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, claim_namespace: ns, claim: a}
            exp_annotations:
              summary: The standby of claim ns/a is late
              description: "A failover would lose more than the claim allows for. `kubectl localpath explain` gives the cause."
  - name: a claim with no whole standby, and not one whose first copy ends
    interval: 1m
    input_series:
      - {series: 'localpath_standby_whole{node="n1", claim_namespace="ns", claim="a"}', values: 0x40}
      - {series: 'localpath_standby_whole{node="n1", claim_namespace="ns", claim="b"}', values: 0x20 1x20}
    alert_rule_test:
      - {alertname: LocalpathUnprotected, eval_time: 29m, exp_alerts: []}
      - alertname: LocalpathUnprotected
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, claim_namespace: ns, claim: a}
            exp_annotations:
              summary: Claim ns/a has no whole standby
              description: "It cannot fail over if its node is lost. `kubectl localpath explain` gives the cause."
  - name: pods that a cut-off node has frozen
    interval: 1m
    input_series:
      - {series: 'localpath_standby_pods_stopped{node="n1", claim_namespace="ns", claim="a"}', values: 0 0 1x5}
      - {series: 'localpath_standby_pods_stopped{node="n1", claim_namespace="ns", claim="b"}', values: 0x7}
    alert_rule_test:
      - {alertname: LocalpathPodsStopped, eval_time: 1m, exp_alerts: []}
      - alertname: LocalpathPodsStopped
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, node: n1, claim_namespace: ns, claim: a}
            exp_annotations:
              summary: The pods of claim ns/a are frozen
              description: "Their node reaches neither the API server nor the standby. They go on when it does, unless the claim has failed over."
