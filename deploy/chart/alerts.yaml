# Prometheus alert rules for localpath-csi. docs/monitoring.md shows how to load them.
groups:
  - name: localpath-csi
    rules:
      - alert: LocalpathDiskOffline
        expr: localpath_disk_state{state="offline"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Disk {{ $labels.disk }} on {{ $labels.node }} is offline"
          description: "Its volumes cannot be mounted. Run `localpath-csi disks` in that node's driver pod for the cause."
      - alert: LocalpathDiskUnfit
        expr: localpath_disk_state{state="unfit"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Disk {{ $labels.disk }} on {{ $labels.node }} is unfit for volumes"
          description: "It gets no new volumes, and any that it has are at risk. `kubectl localpath disks` gives the cause and the fix."
      - alert: LocalpathDiskNearlyFull
        expr: localpath_disk_nearly_full == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Disk {{ $labels.disk }} on {{ $labels.node }} has less than 10% free"
          description: "Writes to its soft volumes fail once it is full. Free space there, or enlarge it."
      - alert: LocalpathDiskFull
        expr: localpath_disk_free_bytes / localpath_disk_size_bytes < 0.02
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Disk {{ $labels.disk }} on {{ $labels.node }} has less than 2% free"
          description: "Writes to its soft volumes are about to fail. Free space there, or enlarge it."
      - alert: LocalpathRecordDamaged
        expr: localpath_disk_damaged_records > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Disk {{ $labels.disk }} on {{ $labels.node }} has a damaged record"
          description: "That volume keeps its data and cannot be mounted. `localpath-csi disks` in that node's driver pod names it."
      - alert: LocalpathPurgeStuck
        expr: localpath_disk_pending_purges > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "Disk {{ $labels.disk }} on {{ $labels.node }} has been erasing deleted volumes for 2 hours"
          description: "Their space is not free yet. The driver's log on that node names any failure."
      - alert: LocalpathVolumeOverSize
        expr: localpath_volume_over_size == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Claim {{ $labels.claim_namespace }}/{{ $labels.claim }} holds more than its size"
          description: "It takes space from the other volumes on its disk. Delete files, or raise the claim's request."
      # A raw block volume counts as all used, and has no inodes.
      - alert: LocalpathVolumeNearlyFull
        expr: |
          localpath_volume_used_bytes / (localpath_volume_size_bytes > 0) > 0.85
            and localpath_volume_used_inodes > 0
            and localpath_volume_over_size == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Claim {{ $labels.claim_namespace }}/{{ $labels.claim }} uses more than 85% of its size"
          description: "If its size is hard, writes will soon fail. Delete files, or raise the claim's request."
      - alert: LocalpathBackupLate
        expr: localpath_backup_late == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "Claim {{ $labels.claim_namespace }}/{{ $labels.claim }} has missed its backup"
          description: "What was written since its last good backup is on one disk only. The claim's events give the cause."
      - alert: LocalpathBackupFailing
        expr: localpath_backup_failing == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Claim {{ $labels.claim_namespace }}/{{ $labels.claim }} cannot be backed up"
          description: "Its last backup failed, its schedule is invalid, or another cluster owns its repository. The claim's events say which."
      - alert: LocalpathSnapshotLate
        expr: localpath_snapshot_late == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Claim {{ $labels.claim_namespace }}/{{ $labels.claim }} has missed its scheduled snapshot"
          description: "It cannot be reverted to a recent state. The claim's events give the cause."
      - alert: LocalpathSnapshotFailing
        expr: localpath_snapshot_failing == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Claim {{ $labels.claim_namespace }}/{{ $labels.claim }} cannot have its scheduled snapshots taken"
          description: "Its last snapshot failed, or its schedule is invalid. The claim's events say which."
      - alert: LocalpathStandbyLate
        expr: localpath_standby_late == 1 and localpath_standby_whole == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The standby of claim {{ $labels.claim_namespace }}/{{ $labels.claim }} is late"
          description: "A failover would lose more than the claim allows for. `kubectl localpath explain` gives the cause."
      - alert: LocalpathUnprotected
        expr: localpath_standby_whole == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Claim {{ $labels.claim_namespace }}/{{ $labels.claim }} has no whole standby"
          description: "It cannot fail over if its node is lost. `kubectl localpath explain` gives the cause."
      - alert: LocalpathPodsStopped
        expr: localpath_standby_pods_stopped == 1
        labels: {severity: critical}
        annotations:
          summary: "The pods of claim {{ $labels.claim_namespace }}/{{ $labels.claim }} are frozen"
          description: "Their node reaches neither the API server nor the standby. They go on when it does, unless the claim has failed over."
      - alert: LocalpathClaimsHidden
        expr: count(localpath_claims_hidden) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus may not see the metrics of volumes, so their alerts cannot fire"
          description: "Let its service account get the non-resource URL /metrics. docs/monitoring.md has the other ways."
      # The other codes are answers, such as "no room here" or "busy".
      - alert: LocalpathCallsFailing
        expr: rate(localpath_calls_total{code=~"Internal|Unknown|DeadlineExceeded"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} keeps failing with {{ $labels.code }} on {{ or $labels.node \"the controller\" }}"
          description: "The driver's log there gives the cause of each failure."
