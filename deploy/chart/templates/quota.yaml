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
