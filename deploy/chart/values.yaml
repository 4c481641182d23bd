# docs/install.md describes these. values.schema.json refuses any other.

# The folders that hold volumes, on every node.
disks: [/var/lib/localpath]

# Disks that lie in memory on purpose, and are empty after each boot. Any other such disk gets no volumes.
memoryDisks: []

# Paths by node and by class, in the form of local-path's config.json. If set, it replaces disks.
# The ConfigMap localpath-config, which this chart never writes, replaces both while it exists.
config: {}

# StorageClasses by name. Each may set parameters, reclaimPolicy, volumeBindingMode and mountOptions.
# Set a name to null to leave that class out.
classes:
  localpath: {}
  localpath-sized:
    parameters: {sizeLimit: hard}

# Which of those classes serves claims that name none.
defaultClass: ""

# Where each node remembers its disks and mounts. It must outlive a reboot.
stateDir: /var/lib/localpath-state

# The kubelet's --root-dir.
kubeletDir: /var/lib/kubelet

snapshots:
  # Needs the VolumeSnapshot CRDs and a snapshot-controller in the cluster.
  enabled: false

# Keeps one node from posing as another, and the controller to its job: see docs/security.md. Needs Kubernetes 1.30 or later.
admissionPolicy: true

image:
  # The driver is REGISTRY/localpath-csi:TAG. With no tag, it is the chart's appVersion.
  registry: ghcr.io/localpath-csi
  tag: ""
  sidecarRegistry: registry.k8s.io/sig-storage
  # Secrets in localpath-system, each as {name: NAME}.
  pullSecrets: []

# Where the DaemonSet runs. A node without it can neither make nor mount volumes.
node:
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]

controller:
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []

# By container.
resources:
  driver:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {cpu: "1", memory: 1Gi} # backups and restores run in this container
  provisioner:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {cpu: 750m, memory: 512Mi}
  registrar:
    requests: {cpu: 5m, memory: 16Mi}
    limits: {cpu: 250m, memory: 128Mi}
  snapshotter:
    requests: {cpu: 5m, memory: 32Mi}
    limits: {cpu: 500m, memory: 256Mi}
  controller:
    requests: {cpu: 5m, memory: 32Mi}
    limits: {cpu: 500m, memory: 512Mi}
  resizer:
    requests: {cpu: 5m, memory: 32Mi}
    limits: {cpu: 500m, memory: 512Mi}

monitoring:
  # These two need the Prometheus Operator's CRDs.
  serviceMonitor: false
  alertRules: false
  # A ConfigMap that Grafana's sidecar loads.
  dashboard: false
  # For these objects, so that your Prometheus selects them.
  labels: {}
