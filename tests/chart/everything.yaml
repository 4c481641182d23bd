# Sets every value of the chart, for helm lint.
disks: [/srv/a, "/srv/with space"]
memoryDisks: [/srv/a]
config:
  memoryDisks: [/srv/a]
  nodePathMap:
    - {node: DEFAULT_PATH_FOR_NON_LISTED_NODES, paths: [/srv/a]}
  storageClassConfigs:
    fast:
      nodePathMap: [{node: big, paths: ["/srv/$(NODE_NAME): #1"]}]
classes:
  localpath-sized: null
  fast:
    parameters: {storageClassConfig: fast, mode: "0700"}
    reclaimPolicy: Retain
    volumeBindingMode: Immediate
    mountOptions: [noatime]
defaultClass: fast
stateDir: /usr/local/localpath-state
kubeletDir: /var/lib/k0s/kubelet
snapshots: {enabled: true}
admissionPolicy: false
image:
  registry: registry.example.com:5000/storage
  tag: v9
  sidecarRegistry: registry.example.com:5000/mirror
  pullSecrets: [{name: registry}]
node:
  nodeSelector: {disks: "true"}
  tolerations: []
controller:
  nodeSelector: {role: system}
  tolerations: [{key: system, operator: Exists}]
resources:
  driver: {limits: {cpu: 2}}
monitoring:
  serviceMonitor: true
  alertRules: true
  dashboard: true
  labels: {release: prometheus}
