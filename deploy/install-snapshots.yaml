# Installs localpath-csi with snapshots: kubectl apply -f deploy/install-snapshots.yaml
# docs/install.md shows how to get the image onto the nodes, and what can be changed in a copy of this file.
# It is made from deploy/chart by `make manifests`.
apiVersion: v1
kind: Namespace
metadata:
  name: localpath-system
  annotations:
    # localpath-config lives here, and is not Helm's to delete.
    helm.sh/resource-policy: keep
    # OpenShift's default node selector would keep the driver off some nodes.
    openshift.io/node-selector: ""
  labels:
    app.kubernetes.io/name: localpath-csi
    # The driver mounts directories into pods, which takes a privileged container.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
---
# This limits nothing. GKE admits a pod of a system priority class only where a quota covers that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: localpath-csi-critical-pods
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: localpath-csi-controller
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: localpath-csi-node
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
---
# Soft sizes: a claim of any size binds while the disk has room, and overuse raises a warning.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: localpath
  labels:
    app.kubernetes.io/name: localpath-csi
provisioner: localpath.csi
volumeBindingMode: WaitForFirstConsumer
reclaimPolicy: Delete
allowVolumeExpansion: true
---
# Hard sizes: the space is reserved, and a write past the size fails.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: localpath-sized
  labels:
    app.kubernetes.io/name: localpath-csi
provisioner: localpath.csi
parameters:
  sizeLimit: hard
volumeBindingMode: WaitForFirstConsumer
reclaimPolicy: Delete
allowVolumeExpansion: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: localpathnodes.localpath.csi
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  group: localpath.csi
  names:
    kind: LocalPathNode
    listKind: LocalPathNodeList
    plural: localpathnodes
    singular: localpathnode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[0].status
      name: Ready
      type: string
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .status.disksOnline
      name: Disks
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: LocalPathNode is what the driver on the node of its name tells
          the cluster. Only that driver writes it.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          status:
            description: LocalPathNodeStatus is as the driver last wrote it, which
              may have been before the node went down.
            properties:
              conditions:
                description: Ready, if some disk takes new volumes.
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: |-
                        lastTransitionTime is the last time the condition transitioned from one status to another.
                        This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: |-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: |-
                        observedGeneration represents the .metadata.generation that the condition was set based upon.
                        For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date
                        with respect to the current state of the instance.
                      format: int64
                      minimum: 0
                      type: integer
                    reason:
                      description: |-
                        reason contains a programmatic identifier indicating the reason for the condition's last transition.
                        Producers of specific condition types may define expected values and meanings for this field,
                        and whether the values are considered a guaranteed API.
                        The value should be a CamelCase string.
                        This field may not be empty.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      maxLength: 316
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              disks:
                items:
                  description: DiskStatus is one of the node's disks or shares.
                  properties:
                    id:
                      description: DiskID is the identity that a disk carries.
                      type: string
                    path:
                      type: string
                    state:
                      description: online, draining, offline or unfit.
                      type: string
                  required:
                  - path
                  - state
                  type: object
                type: array
              disksOnline:
                type: string
              guarded:
                description: The volumes whose pods the node stops when it is cut
                  off.
                items:
                  description: |-
                    ID names one volume as DISK-NONCE-KEY, and is safe as a file name.
                    The nonce keeps a late call for a deleted volume away from a new one of the same name.
                  type: string
                type: array
              keptData:
                description: KeptData lets other nodes keep a claim from starting
                  empty while this one has its data.
                properties:
                  awaited:
                    description: While joining, the disks that had volumes in the
                      node's last cluster.
                    items:
                      description: DiskID is the identity that a disk carries.
                      type: string
                    type: array
                  claims:
                    additionalProperties:
                      items:
                        type: string
                      type: array
                    description: For each disk, the sorted digests of the claims that
                      must not start empty.
                    type: object
                  disks:
                    additionalProperties:
                      type: boolean
                    description: For each disk that is online, whether it has volumes.
                    type: object
                  joining:
                    description: The cluster or the driver is new, and the node has
                      yet to hear from all others.
                    type: boolean
                  unaccepted:
                    description: While joining, the path of a disk that stays offline
                      until a person has said that it is no copy.
                    type: string
                type: object
              moveHeartbeat:
                description: Renewed only while the node takes part in a move, so
                  that the controller notices a dead driver in seconds.
                format: date-time
                pattern: ^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z$
                type: string
              moves:
                additionalProperties:
                  description: |-
                    MoveReport is what a node says of one volume of a move. Its fenced, arrived and done stay true until the move says
                    otherwise, so the controller may act on an old report.
                  properties:
                    arrived:
                      description: The copy, once it is whole and synced.
                      properties:
                        backend:
                          description: Backend names a way to keep a volume's data.
                          type: string
                        id:
                          description: |-
                            ID names one volume as DISK-NONCE-KEY, and is safe as a file name.
                            The nonce keeps a late call for a deleted volume away from a new one of the same name.
                          type: string
                        path:
                          type: string
                      required:
                      - backend
                      - id
                      - path
                      type: object
                    bytes:
                      format: int64
                      type: integer
                    done:
                      description: A phase from the commit on, once the node has taken
                        its step of it.
                      type: string
                    error:
                      description: Why the last try failed.
                      type: string
                    fenced:
                      type: boolean
                    holder:
                      description: What keeps the source from its last pass, when
                        no mount of the driver's does.
                      type: string
                    instant:
                      description: 'With that, in a failover: the instant that the
                        copy holds, and for a standby its StandbyReport.LossSeconds.'
                      format: date-time
                      type: string
                    kept:
                      description: The source, for as long as it waits for its copy
                        to be in service.
                      properties:
                        backend:
                          description: Backend names a way to keep a volume's data.
                          type: string
                        id:
                          description: |-
                            ID names one volume as DISK-NONCE-KEY, and is safe as a file name.
                            The nonce keeps a late call for a deleted volume away from a new one of the same name.
                          type: string
                        path:
                          type: string
                      required:
                      - backend
                      - id
                      - path
                      type: object
                    lossSeconds:
                      format: int64
                      type: integer
                    permanent:
                      description: More tries will not help.
                      type: boolean
                    stage:
                      description: How far the source's stream is, while it has one.
                      type: string
                    total:
                      format: int64
                      type: integer
                  type: object
                description: The node's part in moves, by the move's ID and the PV.
                type: object
              pod:
                description: The driver's pod.
                type: string
              shares:
                description: Each sharedFileSystemPath. One that is offline has an
                  id if the node has had it before.
                items:
                  description: DiskStatus is one of the node's disks or shares.
                  properties:
                    id:
                      description: DiskID is the identity that a disk carries.
                      type: string
                    path:
                      type: string
                    state:
                      description: online, draining, offline or unfit.
                      type: string
                  required:
                  - path
                  - state
                  type: object
                type: array
              standbys:
                additionalProperties:
                  description: StandbyReport is what a node says of a standby that
                    is assigned to it. It does not change while rounds go well.
                  properties:
                    expired:
                      description: The primary stops its own pods when it is cut off,
                        and has been silent for so long that it must have.
                      type: boolean
                    instant:
                      description: The instant that the copy holds. It is the same
                        in a group, unless that has no whole generation in common.
                      format: date-time
                      type: string
                    lossSeconds:
                      description: From that instant to the primary's last sign of
                        life.
                      format: int64
                      type: integer
                    quiet:
                      description: It does not hear the primary. Only then are the
                        fields below set.
                      type: boolean
                    refusal:
                      description: Why this node cannot keep the copy, as for a lack
                        of room. Another node should be tried.
                      type: string
                    source:
                      description: Of the assignment.
                      type: string
                    token:
                      type: string
                    whole:
                      description: It has a whole generation that was sent under that
                        assignment.
                      type: boolean
                  required:
                  - source
                  - token
                  type: object
                description: The standbys that are assigned to the node, by their
                  PV.
                type: object
              transferKey:
                description: The fingerprint of the key with which that pod talks
                  to other nodes.
                type: string
              version:
                type: string
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: volumemoves.localpath.csi
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  group: localpath.csi
  names:
    kind: VolumeMove
    listKind: VolumeMoveList
    plural: volumemoves
    singular: volumemove
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.claims
      name: Claims
      type: string
    - jsonPath: .status.from
      name: From
      type: string
    - jsonPath: .spec.to
      name: To
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.progress
      name: Progress
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.failover
      name: Failover
      priority: 1
      type: string
    - jsonPath: .status.conditions[0].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: VolumeMove moves volumes from one node to another, together.
          Their claims keep their names.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          spec:
            description: VolumeMoveSpec says what moves, and where to.
            properties:
              bytesPerSecond:
                description: The most to send in a second while the pods run. It may
                  be changed; 0 is no limit.
                format: int64
                minimum: 0
                type: integer
              cancel:
                description: Undo the move, unless it is committed.
                type: boolean
              claims:
                description: The claims to move. The other claims of their pods come
                  along.
                items:
                  description: Claim names the PersistentVolumeClaim that a volume
                    was made for. It is empty without Kubernetes.
                  properties:
                    name:
                      type: string
                    namespace:
                      type: string
                  required:
                  - name
                  - namespace
                  type: object
                maxItems: 64
                minItems: 1
                type: array
                x-kubernetes-validations:
                - message: 'spec.claims is fixed: make a new move'
                  rule: self == oldSelf
              failover:
                description: Makes the move a failover, which takes nothing from the
                  source. Each volume of the plan then has a content.
                enum:
                - Tainted
                - Deleted
                - Silent
                - NotReady
                - DiskLost
                - Drained
                - Requested
                type: string
              force:
                description: Also stop pods that nothing would make again.
                type: boolean
              maxLossSeconds:
                description: In a failover, the most that a standby may have lost.
                  Without it any whole copy will do.
                format: int64
                type: integer
              plan:
                description: The exact volumes to move, which the kubectl plugin gives
                  in place of claims.
                properties:
                  from:
                    type: string
                  volumes:
                    items:
                      description: MoveVolume is one PV of a move, as it was when
                        the move was planned.
                      properties:
                        claim:
                          description: Claim names the PersistentVolumeClaim that
                            a volume was made for. It is empty without Kubernetes.
                          properties:
                            name:
                              type: string
                            namespace:
                              type: string
                          required:
                          - name
                          - namespace
                          type: object
                        claimUID:
                          description: Empty unless the PV was bound.
                          type: string
                        content:
                          description: The controller sets it to Standby if the destination
                            has one.
                          enum:
                          - Standby
                          - Backup
                          - Empty
                          type: string
                        copy:
                          description: The volume on the destination. The controller
                            writes it together with the phase Committed.
                          properties:
                            backend:
                              description: Backend names a way to keep a volume's
                                data.
                              type: string
                            id:
                              description: |-
                                ID names one volume as DISK-NONCE-KEY, and is safe as a file name.
                                The nonce keeps a late call for a deleted volume away from a new one of the same name.
                              type: string
                            path:
                              type: string
                          required:
                          - backend
                          - id
                          - path
                          type: object
                        origin:
                          description: The volume on the source. The controller writes
                            it together with the phase Reverting.
                          properties:
                            backend:
                              description: Backend names a way to keep a volume's
                                data.
                              type: string
                            id:
                              description: |-
                                ID names one volume as DISK-NONCE-KEY, and is safe as a file name.
                                The nonce keeps a late call for a deleted volume away from a new one of the same name.
                              type: string
                            path:
                              type: string
                          required:
                          - backend
                          - id
                          - path
                          type: object
                        pv:
                          type: string
                        source:
                          description: |-
                            ID names one volume as DISK-NONCE-KEY, and is safe as a file name.
                            The nonce keeps a late call for a deleted volume away from a new one of the same name.
                          type: string
                        token:
                          description: Of the assignment, with the content Standby.
                          type: string
                        uid:
                          description: |-
                            UID is a type that holds unique ID values, including UUIDs.  Because we
                            don't ONLY use UUIDs, this is an alias to string.  Being a type captures
                            intent and helps make sure that UIDs and names do not get conflated.
                          type: string
                      required:
                      - pv
                      - source
                      - uid
                      type: object
                    maxItems: 64
                    minItems: 1
                    type: array
                required:
                - from
                - volumes
                type: object
              revertRequested:
                description: When someone last asked to revert a committed move whose
                  destination is lost, with six decimals.
                format: date-time
                pattern: ^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z$
                type: string
              to:
                description: The name of the node to move to.
                minLength: 1
                type: string
              ttlSecondsAfterFinished:
                description: How long the move is kept once it has ended. By default
                  it stays until it is deleted.
                format: int32
                maximum: 2147483647
                minimum: 0
                type: integer
            required:
            - to
            type: object
            x-kubernetes-validations:
            - message: give spec.claims, and no plan
              rule: has(self.claims) != has(self.plan)
            - message: 'spec.to is fixed: make a new move'
              rule: self.to == oldSelf.to
          status:
            description: VolumeMoveStatus is the controller's record of a move. Nodes
              act on it.
            properties:
              claims:
                type: string
              conditions:
                description: Complete, Failed and Committed.
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: |-
                        lastTransitionTime is the last time the condition transitioned from one status to another.
                        This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: |-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: |-
                        observedGeneration represents the .metadata.generation that the condition was set based upon.
                        For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date
                        with respect to the current state of the instance.
                      format: int64
                      minimum: 0
                      type: integer
                    reason:
                      description: |-
                        reason contains a programmatic identifier indicating the reason for the condition's last transition.
                        Producers of specific condition types may define expected values and meanings for this field,
                        and whether the values are considered a guaranteed API.
                        The value should be a CamelCase string.
                        This field may not be empty.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      maxLength: 316
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              copiedBytes:
                description: Bytes of the first pass that have been sent.
                format: int64
                type: integer
              evicted:
                description: When the first of them that will be made again was evicted.
                format: date-time
                type: string
              from:
                type: string
              instant:
                description: 'In a failover, from the commit on: the instant of the
                  oldest content, and the most that a standby has lost.'
                format: date-time
                type: string
              lossSeconds:
                format: int64
                type: integer
              note:
                description: What an ended move has left for a node that is away.
                type: string
              phase:
                description: MovePhase is written before the steps that it names,
                  and never goes back.
                type: string
              pods:
                description: The pods that were on the source when it was fenced.
                  No other can have a mount.
                items:
                  description: |-
                    UID is a type that holds unique ID values, including UUIDs.  Because we
                    don't ONLY use UUIDs, this is an alias to string.  Being a type captures
                    intent and helps make sure that UIDs and names do not get conflated.
                  type: string
                type: array
              podsStopped:
                description: All of those pods have ended.
                type: boolean
              progress:
                type: string
              reason:
                description: Why the volumes do not move.
                type: string
              resumed:
                description: When a pod was seen running on the destination.
                format: date-time
                type: string
              revertDeclined:
                description: The spec's revertRequested, once the destination has
                  outlived that request.
                format: date-time
                type: string
              since:
                description: When the move entered its phase.
                format: date-time
                type: string
              totalBytes:
                format: int64
                type: integer
              undoneIn:
                description: The phase that Undoing followed.
                type: string
              volumes:
                items:
                  description: MoveVolume is one PV of a move, as it was when the
                    move was planned.
                  properties:
                    claim:
                      description: Claim names the PersistentVolumeClaim that a volume
                        was made for. It is empty without Kubernetes.
                      properties:
                        name:
                          type: string
                        namespace:
                          type: string
                      required:
                      - name
                      - namespace
                      type: object
                    claimUID:
                      description: Empty unless the PV was bound.
                      type: string
                    content:
                      description: The controller sets it to Standby if the destination
                        has one.
                      enum:
                      - Standby
                      - Backup
                      - Empty
                      type: string
                    copy:
                      description: The volume on the destination. The controller writes
                        it together with the phase Committed.
                      properties:
                        backend:
                          description: Backend names a way to keep a volume's data.
                          type: string
                        id:
                          description: |-
                            ID names one volume as DISK-NONCE-KEY, and is safe as a file name.
                            The nonce keeps a late call for a deleted volume away from a new one of the same name.
                          type: string
                        path:
                          type: string
                      required:
                      - backend
                      - id
                      - path
                      type: object
                    origin:
                      description: The volume on the source. The controller writes
                        it together with the phase Reverting.
                      properties:
                        backend:
                          description: Backend names a way to keep a volume's data.
                          type: string
                        id:
                          description: |-
                            ID names one volume as DISK-NONCE-KEY, and is safe as a file name.
                            The nonce keeps a late call for a deleted volume away from a new one of the same name.
                          type: string
                        path:
                          type: string
                      required:
                      - backend
                      - id
                      - path
                      type: object
                    pv:
                      type: string
                    source:
                      description: |-
                        ID names one volume as DISK-NONCE-KEY, and is safe as a file name.
                        The nonce keeps a late call for a deleted volume away from a new one of the same name.
                      type: string
                    token:
                      description: Of the assignment, with the content Standby.
                      type: string
                    uid:
                      description: |-
                        UID is a type that holds unique ID values, including UUIDs.  Because we
                        don't ONLY use UUIDs, this is an alias to string.  Being a type captures
                        intent and helps make sure that UIDs and names do not get conflated.
                      type: string
                  required:
                  - pv
                  - source
                  - uid
                  type: object
                type: array
              waiting:
                description: What the move waits for, as in "for pod shop/db-0 to
                  stop".
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: volumereplacements.localpath.csi
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  group: localpath.csi
  names:
    kind: VolumeReplacement
    listKind: VolumeReplacementList
    plural: volumereplacements
    singular: volumereplacement
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.operation
      name: Operation
      type: string
    - jsonPath: .spec.old.spec.claimRef.name
      name: Claim
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          VolumeReplacement replaces the PV of its name with another, under the same claim. It is also the lock on that PV,
          and goes once the work is done. The kubectl plugin and moves make these.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          spec:
            description: VolumeReplacementSpec holds both PVs. From the removal of
              one to the creation of the other, nothing else does.
            properties:
              move:
                description: The ID of the VolumeMove that drives it.
                type: string
              new:
                type: object
                x-kubernetes-preserve-unknown-fields: true
              nodeLost:
                description: The old PV's node is lost.
                type: boolean
              old:
                type: object
                x-kubernetes-preserve-unknown-fields: true
              operation:
                description: Operation says why a PV is replaced.
                type: string
            required:
            - new
            - old
            - operation
            type: object
          status:
            default:
              phase: Requested
            description: VolumeReplacementStatus is the controller's record of a replacement.
            properties:
              conditions:
                description: Failed, whose message says why it was refused.
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: |-
                        lastTransitionTime is the last time the condition transitioned from one status to another.
                        This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: |-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: |-
                        observedGeneration represents the .metadata.generation that the condition was set based upon.
                        For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date
                        with respect to the current state of the instance.
                      format: int64
                      minimum: 0
                      type: integer
                    reason:
                      description: |-
                        reason contains a programmatic identifier indicating the reason for the condition's last transition.
                        Producers of specific condition types may define expected values and meanings for this field,
                        and whether the values are considered a guaranteed API.
                        The value should be a CamelCase string.
                        This field may not be empty.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      maxLength: 316
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              phase:
                description: ReplacementPhase is written before the step that it names.
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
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
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: localpath-csi-node
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: localpath-csi
      app.kubernetes.io/component: node
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # No surge: a disk serves one driver at a time.
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: localpath-csi
        app.kubernetes.io/component: node
      annotations:
        kubectl.kubernetes.io/default-container: driver
        prometheus.io/scrape: "true"
        prometheus.io/port: "9809"
    spec:
      serviceAccountName: localpath-csi-node
      # The process that thaws paused pods has to outlive this pod, and so its PID namespace.
      hostPID: true
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      volumes:
        - name: kubelet
          hostPath:
            # The kubelet's directory (its --root-dir). Every other use refers to this line.
            path: &kubelet-dir /var/lib/kubelet
            type: Directory
        - name: host
          hostPath:
            path: /
            type: Directory
        - name: state
          hostPath:
            # The state folder on the node. The container sees it at --state-dir, wherever it is.
            path: /var/lib/localpath-state
            type: DirectoryOrCreate
        - name: proc
          hostPath:
            path: /proc
            type: Directory
      # Every container sets limits as well as requests, so that any ResourceQuota can admit the pod.
      initContainers:
        # The driver's view of the host needs the node's / to be a shared mount. Where it is not, as without systemd,
        # this does `mount --make-rshared /`. Elsewhere it changes nothing.
        - name: share-mounts
          image: ghcr.io/localpath-csi/localpath-csi:v0.2.0
          imagePullPolicy: IfNotPresent
          args: [share-mounts, --host-proc=/host-proc]
          resources:
            limits:
              cpu: "1"
              memory: 1Gi
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: proc
              mountPath: /host-proc
              readOnly: true
      containers:
        - name: driver
          image: ghcr.io/localpath-csi/localpath-csi:v0.2.0
          imagePullPolicy: IfNotPresent
          args:
            - node
            - --endpoint=unix:///csi/csi.sock
            - --node-id=$(NODE_NAME)
            - --data-dir=/var/lib/localpath
            # If you create this ConfigMap, its config.json replaces the disks above: see docs/disks.md.
            - --config-map=localpath-config
            - --state-dir=/var/lib/localpath-state
            - --host-root=/host
            - --http-endpoint=:9809
            - --transfer-endpoint=:9810
            - --snapshots
          env: &pod-identity
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: KUBELET_DIR
              value: *kubelet-dir
          ports:
            - name: http
              containerPort: 9809
            - name: transfer
              containerPort: 9810
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          # Patient, because a restart also restarts the provisioner, and a busy disk is no reason for one.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            limits:
              cpu: "1"
              memory: 1Gi
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - &socket
              name: kubelet
              subPath: plugins/localpath.csi
              mountPath: /csi
            - name: kubelet
              mountPath: *kubelet-dir
              mountPropagation: Bidirectional
            # The whole host, so that a disk which is mounted later appears without a restart.
            - name: host
              mountPath: /host
              # What a pod mounts inside its volume then reaches the disk, and from there the volume's other pods.
              mountPropagation: Bidirectional
            - name: state
              mountPath: /var/lib/localpath-state
        - name: provisioner
          image: registry.k8s.io/sig-storage/csi-provisioner:v6.4.1
          imagePullPolicy: IfNotPresent
          args:
            # On this socket the driver also checks each claim against the cluster, and gives the node's labels.
            - --csi-address=/csi/provisioner.sock
            - --node-deployment
            - --node-deployment-base-delay=2s
            - --node-deployment-max-delay=10s
            - --strict-topology
            - --immediate-topology=false
            - --extra-create-metadata
            - --timeout=60s
            - --retry-interval-max=30s
            - --kube-api-qps=100
            - --kube-api-burst=300
            - --enable-capacity
            - --capacity-ownerref-level=0
            # After the driver restarts, the provisioner's next call makes it restart too. A short
            # poll usually gets that over with before a claim has to wait for it.
            - --capacity-poll-interval=15s
            - --kube-api-capacity-qps=10
            - --kube-api-capacity-burst=30
            # The controller does this job, also where the snapshot CRDs come later.
            - --snapshot-orphan-sweep-interval=0
          env: *pod-identity
          resources:
            limits:
              cpu: 750m
              memory: 512Mi
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext: &sidecar-security
            runAsUser: 0 # the sockets are root's
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            # SELinux keeps an ordinary container from the socket of a privileged one.
            seLinuxOptions: {type: spc_t}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - *socket
        - name: registrar
          image: registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.18.1
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/csi/csi.sock
            - --kubelet-registration-path=$(KUBELET_DIR)/plugins/localpath.csi/csi.sock
            - --timeout=30s
          env:
            - name: KUBELET_DIR
              value: *kubelet-dir
          resources:
            limits:
              cpu: 250m
              memory: 128Mi
            requests:
              cpu: 5m
              memory: 16Mi
          securityContext: *sidecar-security
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - *socket
            - name: kubelet
              subPath: plugins_registry
              mountPath: /registration
        - name: snapshotter
          image: registry.k8s.io/sig-storage/csi-snapshotter:v8.7.1
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/csi/csi.sock
            - --node-deployment
            - --extra-create-metadata
            - --feature-gates=CSIVolumeGroupSnapshot=false
            # A copy that outlasts a call goes on, but shows as an error in the snapshot's status meanwhile.
            - --timeout=10m
            - --worker-threads=50
            - --retry-interval-max=30s
            - --kube-api-qps=50
            - --kube-api-burst=100
          env:
            # It serves the contents whose managed-by label has this value. A node's name can be too long
            # for a label, so the driver writes its pod's name there.
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          resources:
            limits:
              cpu: 500m
              memory: 256Mi
            requests:
              cpu: 5m
              memory: 32Mi
          securityContext: *sidecar-security
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - *socket
---
# Growth, moves, failovers, adoption and pods with a nodeName need this. Volumes are created, mounted and deleted while it is down.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: localpath-csi-controller
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  # No leader election: every step can be repeated, so a brief overlap of two pods does no harm.
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: localpath-csi
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: localpath-csi
        app.kubernetes.io/component: controller
      annotations:
        kubectl.kubernetes.io/default-container: controller
        prometheus.io/scrape: "true"
        prometheus.io/port: "9809"
    spec:
      serviceAccountName: localpath-csi-controller
      priorityClassName: system-cluster-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        # It fails volumes over, so it must not wait the usual five minutes on a node that is lost.
        # These come first, since the first toleration that matches a taint counts.
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 3}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 3}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: ghcr.io/localpath-csi/localpath-csi:v0.2.0
          imagePullPolicy: IfNotPresent
          args:
            - controller
            # A pod's containers share /dev/shm. With an emptyDir, `kubectl drain` would need --delete-emptydir-data.
            - --endpoint=unix:///dev/shm/csi.sock
            - --http-endpoint=:9809
            - --snapshots
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
          ports:
            - name: http
              containerPort: 9809
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            limits:
              cpu: 500m
              memory: 512Mi
            requests:
              cpu: 5m
              memory: 32Mi
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
        - name: resizer
          image: registry.k8s.io/sig-storage/csi-resizer:v2.3.1
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/dev/shm/csi.sock
            # Volumes grow while in use, so it need not watch every pod.
            - --handle-volume-inuse-error=false
            # Also how soon a refused size is tried again, in case room has been made.
            - --retry-interval-max=1m
            - --kube-api-qps=50
            - --kube-api-burst=100
          resources:
            limits:
              cpu: 500m
              memory: 512Mi
            requests:
              cpu: 5m
              memory: 32Mi
          securityContext: *unprivileged
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: localpath.csi
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  attachRequired: false
  podInfoOnMount: true
  storageCapacity: true
  fsGroupPolicy: File
  seLinuxMount: false
  volumeLifecycleModes: [Persistent]
---
# RBAC gives a verb on all objects of a kind. This keeps the controller's token to the writes of its job.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: localpath-csi-controller
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumes, configmaps]
        operations: [CREATE, UPDATE, DELETE]
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumeclaims, persistentvolumeclaims/status, pods/status, nodes]
        operations: [UPDATE]
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [DELETE]
      - apiGroups: [localpath.csi]
        apiVersions: ["*"]
        resources: [volumereplacements]
        operations: [UPDATE]
      - apiGroups: [snapshot.storage.k8s.io]
        apiVersions: [v1]
        resources: [volumesnapshots, volumesnapshotcontents, volumesnapshotclasses]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: by-the-controller
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:localpath-csi-controller$')
  variables:
    - name: resource
      expression: request.resource.resource
    # dyn, because the kinds have different fields.
    - name: old
      expression: dyn(oldObject)
    - name: new
      expression: "request.operation == 'DELETE' ? dyn(oldObject) : dyn(object)"
    - name: oldAnnotations
      expression: variables.old.metadata.?annotations.orValue({})
    - name: newAnnotations
      expression: variables.new.metadata.?annotations.orValue({})
    - name: oldFinalizers
      expression: variables.old.metadata.?finalizers.orValue([])
    - name: newFinalizers
      expression: variables.new.metadata.?finalizers.orValue([])
    # Whether this is an update of something whose spec is not the controller's own.
    - name: updates
      expression: request.operation == 'UPDATE' && !(variables.resource in ['configmaps', 'volumereplacements'])
    - name: changedSpec
      expression: >-
        (variables.old.spec.map(key, key) + variables.new.spec.map(key, key)).filter(key,
        variables.old.spec[?key] != variables.new.spec[?key])
    - name: changedStatus
      expression: >-
        (variables.old.status.map(key, key) + variables.new.status.map(key, key)).filter(key,
        variables.old.status[?key] != variables.new.status[?key])
    # Other than the driver's own.
    - name: changedAnnotations
      expression: >-
        (variables.oldAnnotations.map(key, key) + variables.newAnnotations.map(key, key)).filter(key,
        variables.oldAnnotations[?key] != variables.newAnnotations[?key] && !key.startsWith('localpath.csi/'))
    - name: changedFinalizers
      expression: >-
        (variables.oldFinalizers + variables.newFinalizers).filter(f,
        (f in variables.oldFinalizers) != (f in variables.newFinalizers) && !f.startsWith('localpath.csi/'))
    - name: isPV
      expression: variables.resource == 'persistentvolumes'
    - name: ownPV
      expression: variables.isPV && variables.new.spec.?csi.?driver.orValue('') == 'localpath.csi'
    # Where a PV that can be adopted has its files.
    - name: location
      expression: >-
        variables.new.spec.?nfs.hasValue() ? variables.new.spec.nfs.server + ':' + variables.new.spec.nfs.path :
        variables.new.spec.?hostPath.?path.orValue(variables.new.spec.?local.?path.orValue(''))
    - name: claimUID
      expression: variables.new.spec.?claimRef.?uid.orValue('')
    - name: scaleDown
      expression: "'cluster-autoscaler.kubernetes.io/scale-down-disabled'"
  validations:
    # Its spec and owners are kept by the rules below.
    - message: of a Node the controller may only set scale-down-disabled, and remove that where it has set it
      reason: Forbidden
      expression: >-
        variables.resource != 'nodes' || variables.new.metadata.?labels == variables.old.metadata.?labels &&
        variables.newFinalizers == variables.oldFinalizers &&
        (variables.oldAnnotations.map(key, key) + variables.newAnnotations.map(key, key)).all(key,
        variables.oldAnnotations[?key] == variables.newAnnotations[?key] ||
        key == 'localpath.csi/keeps-node' && (!(key in variables.newAnnotations) || !(variables.scaleDown in variables.oldAnnotations)) ||
        key == variables.scaleDown && (key in variables.newAnnotations ?
        variables.newAnnotations[key] == 'true' && !(key in variables.oldAnnotations) :
        'localpath.csi/keeps-node' in variables.oldAnnotations))
    - message: the controller may write only PVs of localpath.csi, and the hostPath, local and nfs ones that it adopts
      reason: Forbidden
      expression: "!variables.isPV || variables.ownPV || variables.location != ''"
    # The command makes a ClusterRole with these names for as long as the undo takes.
    - message: the controller may create a hostPath, local or nfs PV only as `kubectl localpath adopt --undo` has granted it, so run that again
      reason: Forbidden
      expression: >-
        !variables.isPV || variables.ownPV || request.operation != 'CREATE' ||
        authorizer.group('localpath.csi').resource('handbacks')
        .name(variables.new.metadata.name + ':' + variables.claimUID + ':' + variables.location).check('create').allowed()
    # Or it would remove a PV that it cannot make again. The finalizer comes before the first change to the PV.
    - message: the controller may go on with an undo only as `kubectl localpath adopt --undo` has granted it, so run that again
      reason: Forbidden
      expression: >-
        variables.resource != 'volumereplacements' || variables.new.spec.operation != 'undo' ||
        size(variables.newFinalizers) == 0 ||
        authorizer.group('localpath.csi').resource('handbacks')
        .name(variables.new.metadata.name).check('create').allowed()
    # A kubelet may read the Secrets that its PVs name.
    - message: the controller may create no PV with a node Secret, which the driver never needs
      reason: Forbidden
      expression: >-
        !variables.ownPV || request.operation != 'CREATE' ||
        !['nodePublishSecretRef', 'nodeStageSecretRef', 'nodeExpandSecretRef'].exists(key, key in variables.new.spec.csi)
    - message: the controller may create and delete a PV only under Retain, and set Delete only where no volume is erased by that
      reason: Forbidden
      expression: >-
        !variables.isPV || variables.new.spec.persistentVolumeReclaimPolicy == 'Retain' ||
        request.operation == 'UPDATE' && (!('persistentVolumeReclaimPolicy' in variables.changedSpec) ||
        variables.new.spec.persistentVolumeReclaimPolicy == 'Delete' &&
        (variables.old.status.phase == 'Bound' || variables.claimUID == ''))
    - message: the controller may change no owner, and of a spec only a PV's reclaim policy and the size of the driver's PVs
      reason: Forbidden
      expression: >-
        !variables.updates || variables.new.metadata.?ownerReferences == variables.old.metadata.?ownerReferences &&
        variables.changedSpec.all(key, variables.isPV && key == 'persistentVolumeReclaimPolicy' || variables.ownPV && key == 'capacity')
    # A policy cannot look up whose claims those are.
    - message: the controller may delete or mark only pods that have a claim
      reason: Forbidden
      expression: >-
        variables.resource != 'pods' ||
        variables.old.spec.?volumes.orValue([]).exists(v, has(v.persistentVolumeClaim) || has(v.ephemeral))
    - message: through a pod's status the controller may only set annotations of localpath.csi, and nominate a node
      reason: Forbidden
      expression: >-
        variables.resource != 'pods' || !variables.updates ||
        size(variables.changedAnnotations) == 0 && variables.new.metadata.?labels == variables.old.metadata.?labels &&
        variables.changedStatus.all(key, key == 'nominatedNodeName')
    # Other people's annotations do not count, because a mutating webhook may add those to any write.
    - message: of Kubernetes' annotations the controller may change only a PV's size before growth, and the selected node of a claim that has no PV, and a Node's scale-down-disabled
      reason: Forbidden
      expression: >-
        !variables.updates || variables.changedAnnotations.all(key, !key.matches('(kubernetes|k8s)[.]io/') ||
        variables.resource == 'nodes' && key == variables.scaleDown ||
        variables.ownPV && key == 'volume.alpha.kubernetes.io/pre-resize-capacity' ||
        variables.resource == 'persistentvolumeclaims' && key == 'volume.kubernetes.io/selected-node' &&
        !has(variables.old.spec.volumeName))
    - message: the controller may change the finalizers only of PVs, and of snapshots and the driver's contents that are being deleted
      reason: Forbidden
      expression: >-
        !variables.updates || variables.isPV || size(variables.changedFinalizers) == 0 ||
        has(variables.old.metadata.deletionTimestamp) && (variables.resource == 'volumesnapshots' ||
        variables.resource == 'volumesnapshotcontents' && variables.old.spec.driver == 'localpath.csi')
    - message: the controller may not change a claim's phase
      reason: Forbidden
      expression: variables.resource != 'persistentvolumeclaims' || !('phase' in variables.changedStatus)
    # localpath-config says which folders of the nodes the driver serves.
    - message: the controller may write no ConfigMap but those of operations that v0.1.0 has begun
      reason: Forbidden
      expression: >-
        variables.resource != 'configmaps' || variables.old.metadata.name != 'localpath-config' &&
        variables.old.metadata.?labels.orValue({}).exists(key, key in ['localpath.csi/move', 'localpath.csi/rebind'])
    - message: the controller may create only a VolumeSnapshotClass of localpath.csi, with no parameters
      reason: Forbidden
      expression: >-
        variables.resource != 'volumesnapshotclasses' || variables.new.driver == 'localpath.csi' && !has(variables.new.parameters)
---
# All node plugins share one service account, so RBAC cannot tell them apart. This does, by the node and pod in each one's token.
# It needs Kubernetes 1.30. See docs/security.md.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: localpath-csi-node
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumes, persistentvolumeclaims]
        operations: [CREATE, UPDATE, DELETE]
      - apiGroups: [localpath.csi]
        apiVersions: ["*"]
        resources: [localpathnodes, localpathnodes/status]
        operations: [CREATE, UPDATE]
      - apiGroups: [storage.k8s.io]
        apiVersions: [v1]
        resources: [csistoragecapacities]
        operations: [CREATE, UPDATE, DELETE]
      - apiGroups: [snapshot.storage.k8s.io]
        apiVersions: [v1]
        resources: [volumesnapshots, volumesnapshotcontents, volumesnapshotcontents/status]
        operations: [UPDATE]
  matchConditions:
    # In any namespace, so that a copy of the manifest with another one is not left unguarded.
    - name: by-a-node-plugin
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:localpath-csi-node$')
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
    - name: pod
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/pod-name'].orValue([''])[0]
    - name: ownValue
      expression: >-
        size(variables.node) <= 63
        ? '^' + variables.node.replace('.', '[.]') + '$'
        : '^' + variables.node.substring(0, 46).replace('.', '-') + '_[0-9a-f]{16}$'
    - name: resource
      expression: request.resource.resource
    # dyn, because the kinds have different fields.
    - name: old
      expression: dyn(oldObject)
    - name: new
      expression: "request.operation == 'DELETE' ? dyn(oldObject) : dyn(object)"
    - name: oldAnnotations
      expression: variables.old.metadata.?annotations.orValue({})
    - name: newAnnotations
      expression: variables.new.metadata.?annotations.orValue({})
    - name: oldFinalizers
      expression: variables.old.metadata.?finalizers.orValue([])
    - name: newFinalizers
      expression: variables.new.metadata.?finalizers.orValue([])
    # The finalizers and annotations that an update changes. Other people's annotations do not count, nor do labels,
    # because a mutating webhook may add those to any write.
    - name: changed
      expression: >-
        variables.oldFinalizers.filter(f, !(f in variables.newFinalizers)) +
        variables.newFinalizers.filter(f, !(f in variables.oldFinalizers)) +
        (variables.oldAnnotations.map(key, key) + variables.newAnnotations.map(key, key)).filter(key,
        variables.oldAnnotations[?key] != variables.newAnnotations[?key] && key.matches('(kubernetes[.]io|k8s[.]io|localpath[.]csi)/'))
    # What the sidecars change, by resource.
    - name: changeable
      expression: >-
        {'persistentvolumes': ['external-provisioner.volume.kubernetes.io/finalizer'],
        'persistentvolumeclaims': ['provisioner.storage.kubernetes.io/cloning-protection', 'volume.kubernetes.io/selected-node'],
        'volumesnapshots': ['provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection'],
        'volumesnapshotcontents': ['snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection',
        'snapshot.storage.kubernetes.io/volumesnapshot-being-created']}
    - name: terms
      expression: variables.new.spec.?nodeAffinity.?required.?nodeSelectorTerms.orValue([])
    # For each term of a PV's affinity, the rules that name nodes.
    - name: pins
      expression: variables.terms.map(term, term.?matchExpressions.orValue([]).filter(rule, rule.key == 'localpath.csi/node' && rule.operator == 'In'))
    - name: oldSelected
      expression: variables.oldAnnotations[?'volume.kubernetes.io/selected-node'].orValue('')
    - name: newSelected
      expression: variables.newAnnotations[?'volume.kubernetes.io/selected-node'].orValue('')
    - name: oldHandle
      expression: variables.old.?status.?snapshotHandle.orValue('')
    - name: newHandle
      expression: variables.new.?status.?snapshotHandle.orValue('')
  validations:
    - message: a node plugin must use the token of its pod, which names its node
      reason: Forbidden
      expression: variables.node != '' && variables.pod != ''
    # It holds the node's transfer key, and its reports on moves.
    - message: a node plugin may write only its own LocalPathNode
      reason: Forbidden
      expression: variables.resource != 'localpathnodes' || variables.new.metadata.name == variables.node
    - message: a node plugin may publish capacity only for its own node
      reason: Forbidden
      expression: >-
        variables.resource != 'csistoragecapacities' ||
        variables.new.?nodeTopology.?matchLabels[?'localpath.csi/node'].orValue('').matches(variables.ownValue)
    # A new owner could have the garbage collector delete a claim.
    - message: a node plugin may change no spec or owner, and only the finalizers and annotations of its sidecars
      reason: Forbidden
      expression: >-
        request.operation != 'UPDATE' || !(variables.resource in variables.changeable) ||
        variables.new.spec == variables.old.spec && variables.new.metadata.?ownerReferences == variables.old.metadata.?ownerReferences &&
        variables.changed.all(name, name in variables.changeable[variables.resource])
    # Every node's csi-provisioner keeps the finalizer of every PV of the driver, so that is not tied to a node.
    - message: a node plugin may write only PVs of the driver localpath.csi
      reason: Forbidden
      expression: >-
        variables.resource != 'persistentvolumes' || variables.new.spec.?csi.?driver.orValue('') == 'localpath.csi'
    # The ids of a share's volumes begin thus: see pkg/volume/shared.go.
    - message: a node plugin may create a PV only for its own node, or a shared one for no node
      reason: Forbidden
      expression: >-
        variables.resource != 'persistentvolumes' || request.operation != 'CREATE' ||
        !has(variables.new.spec.nodeAffinity) && variables.new.spec.?csi.?volumeHandle.orValue('').startsWith('5ba2ed00') ||
        size(variables.pins) > 0 && variables.pins.all(rules, rules.exists(rule, rule.values.all(value, value.matches(variables.ownValue))))
    # An id is DISK-NONCE-NAME. With another volume's id, a clone of the claim would get that volume's data.
    - message: a node plugin may create a PV only for a volume that is named after the claim
      reason: Forbidden
      expression: >-
        variables.resource != 'persistentvolumes' || request.operation != 'CREATE' ||
        variables.new.metadata.name.endsWith('-' + variables.new.spec.?claimRef.?uid.orValue('')) &&
        variables.new.spec.?csi.?volumeHandle.orValue('').endsWith('-' + variables.new.metadata.name)
    # A kubelet may read the Secrets that its PVs name. Other nodes and the controller act on those annotations.
    - message: a node plugin may create no PV with a node Secret, which the driver never needs, or with an annotation of localpath.csi
      reason: Forbidden
      expression: >-
        variables.resource != 'persistentvolumes' || request.operation != 'CREATE' ||
        !variables.new.spec.?csi.?nodePublishSecretRef.hasValue() && !variables.new.spec.?csi.?nodeStageSecretRef.hasValue() &&
        !variables.new.spec.?csi.?nodeExpandSecretRef.hasValue() && !variables.newAnnotations.exists(key, key.startsWith('localpath.csi/'))
    # A PV that names no node is shared or static, and is deleted by a node that has its volume.
    - message: a node plugin may delete only the PVs of its own node
      reason: Forbidden
      expression: >-
        variables.resource != 'persistentvolumes' || request.operation != 'DELETE' ||
        variables.pins.exists(rules, rules.exists(rule, rule.values.exists(value, value.matches(variables.ownValue)))) ||
        variables.pins.all(rules, size(rules) == 0) &&
        variables.old.status.phase == 'Released' && variables.old.spec.persistentVolumeReclaimPolicy == 'Delete'
    # Nodes race for a claim of an Immediate class, and give up one that they have no room for.
    - message: a node plugin may select only its own node, for a claim of localpath.csi that has none, and give up only its own claims
      reason: Forbidden
      expression: >-
        variables.resource != 'persistentvolumeclaims' || variables.newSelected == variables.oldSelected ||
        variables.oldSelected == variables.node && variables.newSelected == '' ||
        variables.oldSelected == '' && variables.newSelected == variables.node &&
        ['volume.kubernetes.io/storage-provisioner', 'volume.beta.kubernetes.io/storage-provisioner'].exists(key,
        variables.oldAnnotations[?key].orValue('') == 'localpath.csi')
    # It may label another node's content, because a snapshot follows its disk.
    - message: a node plugin may write only VolumeSnapshotContents of localpath.csi that it has labelled as its own
      reason: Forbidden
      expression: >-
        variables.resource != 'volumesnapshotcontents' ||
        variables.new.spec.driver == 'localpath.csi' &&
        variables.new.metadata.?labels[?'snapshot.storage.kubernetes.io/managed-by'].orValue('') == variables.pod &&
        variables.new.metadata.?labels[?'localpath.csi/node'].orValue('').matches(variables.ownValue)
    # With another snapshot's id, restoring or deleting this one would reach that one's data.
    # An id holds the first 30 characters of the VolumeSnapshot's UID, and then a hash.
    # When a snapshot follows its volume, only the disk and the nonce at the start of its id change.
    - message: a node plugin may give a VolumeSnapshotContent only the id of its own snapshot, or of a copy of that
      reason: Forbidden
      expression: >-
        variables.resource != 'volumesnapshotcontents' || variables.newHandle == variables.oldHandle ||
        variables.newHandle == '' && has(variables.old.metadata.deletionTimestamp) ||
        [variables.oldHandle, variables.newHandle].all(id, id.matches('^[0-9a-f]{16}-[0-9a-f]{8}-snapshot-')) &&
        variables.newHandle.substring(26) == variables.oldHandle.substring(26) ||
        variables.oldHandle == '' && (has(variables.old.spec.source.snapshotHandle)
        ? variables.newHandle == variables.old.spec.source.snapshotHandle
        : variables.newHandle.contains('-snapshot-' + variables.old.spec.volumeSnapshotRef.uid.substring(0, 30) + '~'))
---
# Kubernetes lets a kubelet set this label of its Node as it likes. With another node's value it would be sent the pods of that node's volumes.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: localpath-csi-node-label
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: localpath.csi/node, operator: Exists}]
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes, nodes/status]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: by-a-kubelet
      expression: request.userInfo.username.startsWith('system:node:')
  variables:
    - name: node
      expression: object.metadata.name
    - name: ownValue
      expression: >-
        size(variables.node) <= 63
        ? '^' + variables.node.replace('.', '[.]') + '$'
        : '^' + variables.node.substring(0, 46).replace('.', '-') + '_[0-9a-f]{16}$'
    - name: value
      expression: object.metadata.?labels[?'localpath.csi/node'].orValue('')
  validations:
    - message: a kubelet may set the label localpath.csi/node only to its own node's value
      reason: Forbidden
      expression: >-
        variables.value == '' || variables.value.matches(variables.ownValue) ||
        request.operation == 'UPDATE' && variables.value == oldObject.metadata.?labels[?'localpath.csi/node'].orValue('')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: localpath-csi-controller
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  policyName: localpath-csi-controller
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: localpath-csi-node
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  policyName: localpath-csi-node
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: localpath-csi-node-label
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  policyName: localpath-csi-node-label
  validationActions: [Deny]
---
# If the cluster does not know this kind, install the snapshot CRDs and controller as in docs/install.md.
# The driver then makes this class by itself.
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: localpath
  labels:
    app.kubernetes.io/name: localpath-csi
driver: localpath.csi
deletionPolicy: Delete
