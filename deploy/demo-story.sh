# shellcheck shell=bash
# What deploy/demo shows, on any cluster. It expects kubectl and on_node from there, and demo-words.sh.

disk=/var/lib/localpath

claim_events() { kubectl get events --field-selector involvedObject.name=data-store-0 "$@"; }
claim_has_event() { [[ -n $(claim_events --output name) ]]; }
replicas_ready() { [[ $(field statefulset/store .status.readyReplicas) == 3 ]]; }
starts_logged() { [[ $(kubectl exec store-0 -- grep -c started /data/starts) == "$1" ]]; }
volumes_gone() { [[ $(kubectl get pv --output name && echo listed) == listed ]]; }
disk_freed() { [[ $(on_node "$1" du -sm "$disk" | cut -f1) -le 1 ]]; }

claim_waits() {
  narrate "A claim waits for its first pod, since the pod decides which node gets the volume."
  kubectl apply --filename - <<YAML | indent
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data-store-0, labels: {app: store}}
spec:
  storageClassName: localpath
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
YAML
  await "Waiting for its first event" claim_has_event
  show kubectl get pvc
  claim_events --no-headers --output custom-columns=:.message </dev/null | indent
}

statefulset_runs() {
  narrate "A StatefulSet of three replicas uses that claim and makes two more."
  echo "   \$ kubectl apply --filename deploy/examples/statefulset.yaml"
  kubectl apply --filename - <deploy/examples/statefulset.yaml | indent
  await "Waiting for the pods" replicas_ready
  show kubectl get pods --output custom-columns=POD:.metadata.name,STATUS:.status.phase,NODE:.spec.nodeName

  narrate "Each volume is a plain directory on its pod's node."
  kubectl get pv --sort-by .spec.claimRef.name --output "custom-columns=CLAIM:.spec.claimRef.name,\
NODE:.spec.nodeAffinity.required.nodeSelectorTerms[0].matchExpressions[0].values[0],\
DIRECTORY:.spec.csi.volumeAttributes.path" </dev/null | indent
}

data_outlives_pod() {
  local node=$1 directory=$2
  narrate "Data outlives its pod. Each pod adds a line to a file when it starts."
  await "Waiting for the first line" starts_logged 1
  show kubectl exec store-0 -- cat /data/starts
  show kubectl delete pod store-0
  await "Waiting for its replacement" starts_logged 2
  show kubectl exec store-0 -- cat /data/starts
  show_on "$node" cat "$directory/starts"
}

deletion_frees_disk() {
  local node=$1
  narrate "Deleting the claims erases their data and frees the disk."
  show kubectl exec store-0 -- dd if=/dev/zero of=/data/ballast bs=1M count=64
  show_on "$node" du -sh "$disk"
  show kubectl delete statefulset store
  show kubectl delete pvc --selector app=store
  await "Waiting for the volumes to go" volumes_gone
  await "Waiting for the space" disk_freed "$node"
  show kubectl get pv
  show_on "$node" du -sh "$disk"
}

tell_story() {
  local node volume directory
  claim_waits
  statefulset_runs
  node=$(field pod/store-0 .spec.nodeName)
  volume=$(field pvc/data-store-0 .spec.volumeName)
  directory=$(field "pv/$volume" .spec.csi.volumeAttributes.path)
  data_outlives_pod "$node" "$directory"
  deletion_frees_disk "$node"
  printf '\nThat is all. README.md shows how to install the driver on your own cluster.\n'
}
