apiVersion: v2
name: localpath-csi
description: A CSI driver for volumes on a node's own disk
type: application
version: 0.2.0
# The default tag of the driver's image. Run `make manifests` after changing it.
appVersion: v0.2.0
home: https://github.com/localpath-csi/localpath-csi
keywords: [csi, storage, local-path]
