{{- /* A pattern for volume.TopologyValue of variables.node. CEL cannot compute the hash that ends the value of a long name. */}}
{{- define "localpath.ownValue" -}}
- name: ownValue
  expression: >-
    size(variables.node) <= 63
    ? '^' + variables.node.replace('.', '[.]') + '$'
    : '^' + variables.node.substring(0, 46).replace('.', '-') + '_[0-9a-f]{16}$'
{{- end }}

{{- if .Values.admissionPolicy }}
{{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- fail "the admission policy needs Kubernetes 1.30 or later: set admissionPolicy=false, and see docs/security.md for what that allows" }}
{{- end }}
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
    {{- include "localpath.ownValue" . | nindent 4 }}
    {{- include "localpath.objects" . | nindent 4 }}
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
{{ include "localpath.binding" "localpath-csi-node" }}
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
    {{- include "localpath.ownValue" . | nindent 4 }}
    - name: value
      expression: object.metadata.?labels[?'localpath.csi/node'].orValue('')
  validations:
    - message: a kubelet may set the label localpath.csi/node only to its own node's value
      reason: Forbidden
      expression: >-
        variables.value == '' || variables.value.matches(variables.ownValue) ||
        request.operation == 'UPDATE' && variables.value == oldObject.metadata.?labels[?'localpath.csi/node'].orValue('')
---
{{ include "localpath.binding" "localpath-csi-node-label" }}
{{- end }}
