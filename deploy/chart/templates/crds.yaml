{{- /* Made from pkg/api/v1alpha1 by `make manifests`. */}}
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
