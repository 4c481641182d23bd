# What the suite is told about the driver. `run` adds the class, and what differs for the shared one.
SnapshotClass: {FromExistingClassName: localpath}
DriverInfo:
  Name: localpath.csi
  SupportedSizeRange: {Min: 256Mi} # the size of most claims, which must hold a file of MaxFileSize
  MaxFileSize: 104857600
  SupportedFsType: {"": {}, ext4: {}, xfs: {}}
  SupportedMountOption: {noatime: {}, nosuid: {}, nodev: {}}
  TopologyKeys: [localpath.csi/node]
  StressTestOptions: {NumPods: 4, NumRestarts: 2}
  VolumeSnapshotStressTestOptions: {NumPods: 3, NumSnapshots: 3}
  Capabilities:
    block: true
    capacity: true
    capReadOnlyMany: true
    controllerExpansion: true
    exec: true
    fsGroup: true
    multiplePVsSameID: true
    multipods: true
    nodeExpansion: true
    offlineExpansion: true
    onlineExpansion: true
    persistence: true
    pvcDataSource: true
    readWriteOncePod: true
    singleNodeVolume: true
    snapshotDataSource: true
    topology: true
    volumeMountGroup: true

    groupSnapshot: false
    RWX: false # to the suite it means pods on several nodes
    seLinuxMount: false
    snapshotMetadata: false
    volumeLimits: false
