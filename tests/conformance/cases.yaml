# Which cases of the suite run where, and which we skip. The first row that matches a case's class and name decides.
# A row with no classes is for all. One with a skip gives the reason; any other names a lab:
#
#   native       two ordinary nodes
#   sharing      the same, for the shared class
#   guest        two nodes in QEMU
#   disruptive   one ordinary node, whose kubelet the suite may stop; one case at a time
full:
  - classes: [soft]
    match: \((ext4|xfs)\)
    skip: A directory has its disk's filesystem, whatever `fstype` says
  - classes: [soft, shared]
    match: \(default fs\).* correct filesystem size when restoring snapshot
    skip: Wants `df` to show the claim's size, and in a directory it shows the disk's
  - classes: [quota]
    match: \((ext4|block volmode)\)
    skip: A quota is no raw device and has its disk's filesystem, XFS. The image class covers these patterns
  # The suite leaves this one out of the default pattern.
  - classes: [quota]
    match: \(xfs\)\] multiVolume .*restored snapshot
    lab: guest
  - classes: [quota]
    match: \(xfs\)\] (multiVolume|volume-expand)
    skip: On an XFS disk these get the same volumes as the default pattern, which runs
  - match: \(default fs\).* with any volume data source
    skip: Needs the images of a sample populator, which the lab does not build
  - match: remount stale subpath bind mount
    skip: Needs `crictl` on the node
  - classes: [quota]
    match: \[Disruptive\]
    skip: Stops the kubelet over ssh, which guest nodes do not serve
  - classes: [shared]
    match: capacity provides storage capacity information
    skip: The class is Immediate, for which csi-provisioner publishes no capacity and the scheduler reads none
  - classes: [shared]
    match: is outside the volume
    skip: Runs only in guests, which do not have the share

  - match: \[Disruptive\]
    lab: disruptive
  - classes: [shared]
    lab: sharing
  # These link to the node's /bin, which is this machine's. A guest cannot change it.
  - match: is outside the volume
    lab: guest
  # These grow ext4, which root in a container may not.
  - classes: [image]
    match: \(default fs\)\(allowExpansion\)|\(default fs\).* expansion of pvcs created for ephemeral
    lab: guest
  - classes: [quota]
    lab: guest
  - lab: native

# The subset for CI. Cases that match no row are left out.
quick:
  - classes: [soft, image]
    match: \(default fs\)\] (capacity|volumes .*allow exec|subPath .*support readOnly file|provisioning .*mount options)
    lab: quick
  - classes: [soft]
    match: Ephemeral Snapshot \(delete policy\).*\(ephemeral\)|\(late-binding\).*expansion of pvcs
    lab: quick
  - classes: [image]
    match: \(block volmode\)\] volumeMode .*unused volumes|delayed binding.*schedule a pod with AllowedTopologies
    lab: quick
  - classes: [shared]
    match: \(default fs\)\] volumes .*allow exec
    lab: quick
