{{- if .Values.admissionPolicy }}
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
    {{- include "localpath.objects" . | nindent 4 }}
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
{{ include "localpath.binding" "localpath-csi-controller" }}
{{- end }}
