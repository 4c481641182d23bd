# kubectl apply -k deploy, or a base for patches of your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [install.yaml]
