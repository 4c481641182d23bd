apiVersion: v1
kind: ServiceAccount
metadata:
  name: localpath-csi-node
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
---
# What the driver and its sidecars need on each node. The admission policy narrows the writes.
# An audit log may show a watch with no list: a client lists first only where the API server cannot stream lists.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: localpath-csi-node
  labels:
    app.kubernetes.io/name: localpath-csi
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  # update: hands a claim back to the scheduler when the node has no room for it.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, update]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # Whether a pod from before an adoption has ended, so that its old mount can go; which claims share a pod;
  # and which pod scrapes the metrics.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  # Whether the node that last used a disk still runs, and its own Node's labels for allowedTopologies.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  # Under "failover: auto", and for the time that a failover loses: whether a kubelet still renews its Lease.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
  # Its UID tells one cluster from the next.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  # Each node writes its own status, and reads the others' keys and kept data.
  - apiGroups: [localpath.csi]
    resources: [localpathnodes]
    verbs: [get, list, watch, create]
  - apiGroups: [localpath.csi]
    resources: [localpathnodes/status]
    verbs: [patch]
  - apiGroups: [localpath.csi]
    resources: [volumemoves]
    verbs: [list, watch]
  # A copy is kept while its PV is being replaced.
  - apiGroups: [localpath.csi]
    resources: [volumereplacements]
    verbs: [list]
  # Whether a scraper may see the names of claims.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  {{- if .Values.snapshots.enabled }}
  # patch: the driver labels the contents on its disks, and csi-snapshotter notes its progress.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get, list, watch, patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents/status]
    verbs: [update, patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    verbs: [list, watch]
  # update: csi-provisioner's finalizer, which lets a restore finish when its snapshot is deleted meanwhile.
  # list, watch: a snapshot's record keeps its labels for `recover`.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, list, watch, update]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: localpath-csi-node
  labels:
    app.kubernetes.io/name: localpath-csi
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: localpath-csi-node
subjects:
  - kind: ServiceAccount
    name: localpath-csi-node
    namespace: localpath-system
---
# Each node publishes its free space, in objects that its own pod owns.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: localpath-csi-node
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
rules:
  - apiGroups: [storage.k8s.io]
    resources: [csistoragecapacities]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # The config, and moves of v0.1.0 that the controller has yet to take over.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch]
  # Where backups go, and their keys. It can read no other Secret.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [localpath-backup]
    verbs: [get]
  # Tells a ConfigMap that was deleted from one that went with its namespace.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [localpath-system]
    verbs: [get]
  # Lets OpenShift admit the pod. It means nothing elsewhere.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: localpath-csi-node
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: localpath-csi-node
subjects:
  - kind: ServiceAccount
    name: localpath-csi-node
    namespace: localpath-system
