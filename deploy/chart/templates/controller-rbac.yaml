apiVersion: v1
kind: ServiceAccount
metadata:
  name: localpath-csi-controller
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
---
# What the controller and csi-resizer need. The admission policy narrows the writes.
# An audit log may show a watch with no list: a client lists first only where the API server cannot stream lists.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: localpath-csi-controller
  labels:
    app.kubernetes.io/name: localpath-csi
rules:
  # create, update, delete: adoptions and moves replace a PV under the same name. update also assigns a standby.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, patch, create, update, delete]
  # update: selects the node for a pod that skips the scheduler, takes it from a claim whose node is gone,
  # and has a claim bind again at once.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, update]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  # Finds a node's driver, the pods of a claim that grows, and pods that name their node.
  # delete: a pod that a move or a failover has left on the old node, with no container running.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  # A move stops the pods of its claims.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # Whether the nodes of a move still exist, and which nodes are real and no autoscaler's templates.
  # update: marks a node with volumes, so that the Cluster Autoscaler does not remove it.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, update]
  # Annotates the pods of a claim that grows, which wakes their kubelet, and nominates a node with room for all
  # of a pod's claims. Through the status it cannot change what a pod runs.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # create: a move makes a replacement for each of its PVs, and an upgrade makes both kinds.
  - apiGroups: [localpath.csi]
    resources: [volumemoves, volumereplacements]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [localpath.csi]
    resources: [volumemoves/status, volumereplacements/status]
    verbs: [update]
  - apiGroups: [localpath.csi]
    resources: [localpathnodes]
    verbs: [list, watch]
  # Whether the pods of a move from a manifest can run on its destination, also those of workloads at rest.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list]
  - apiGroups: [apps]
    resources: [statefulsets, deployments]
    verbs: [list]
  - apiGroups: [batch]
    resources: [cronjobs]
    verbs: [list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  {{- if .Values.snapshots.enabled }}
  # Lets a deleted VolumeSnapshot go while its disk is away, or after a restore from it was given up.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get, list, watch, patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, list, watch, patch]
  # Makes the VolumeSnapshotClass if the CRDs come after the driver, with Helm's marks from the CSIDriver.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    verbs: [list, create]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers]
    resourceNames: [localpath.csi]
    verbs: [get]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: localpath-csi-controller
  labels:
    app.kubernetes.io/name: localpath-csi
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: localpath-csi-controller
subjects:
  - kind: ServiceAccount
    name: localpath-csi-controller
    namespace: localpath-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: localpath-csi-controller
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
rules:
  # Takes over the moves and adoptions that v0.1.0 has begun.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, update, delete]
  # Room on the nodes that an autoscaler could add. It also withdraws that of a node whose driver has stopped.
  - apiGroups: [storage.k8s.io]
    resources: [csistoragecapacities]
    verbs: [list, watch, create, delete]
  # Lets OpenShift admit the pod with its own user id. It means nothing elsewhere.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [nonroot-v2]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: localpath-csi-controller
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: localpath-csi-controller
subjects:
  - kind: ServiceAccount
    name: localpath-csi-controller
    namespace: localpath-system
