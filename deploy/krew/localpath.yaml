# The plugin's krew manifest. deploy/dist builds the archives, and fills in each @NAME@.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: localpath
spec:
  version: "@VERSION@"
  homepage: https://github.com/localpath-csi/localpath-csi
  shortDescription: Explain, list and repair localpath-csi volumes
  description: |
    Says why a claim is Pending or will not mount, lists the volumes and disks
    of every node, restores deleted claims from the trash, and takes over the
    volumes of local-path-provisioner in place.
  caveats: |
    For completion, link the plugin under a second name in your PATH:
      ln -s "$(command -v kubectl-localpath)" ~/.local/bin/kubectl_complete-localpath
  platforms:
    - selector:
        matchLabels: {os: linux, arch: amd64}
      uri: https://github.com/localpath-csi/localpath-csi/releases/download/@VERSION@/kubectl-localpath_linux_amd64.tar.gz
      sha256: "@linux_amd64@"
      bin: kubectl-localpath
    - selector:
        matchLabels: {os: linux, arch: arm64}
      uri: https://github.com/localpath-csi/localpath-csi/releases/download/@VERSION@/kubectl-localpath_linux_arm64.tar.gz
      sha256: "@linux_arm64@"
      bin: kubectl-localpath
    - selector:
        matchLabels: {os: darwin, arch: amd64}
      uri: https://github.com/localpath-csi/localpath-csi/releases/download/@VERSION@/kubectl-localpath_darwin_amd64.tar.gz
      sha256: "@darwin_amd64@"
      bin: kubectl-localpath
    - selector:
        matchLabels: {os: darwin, arch: arm64}
      uri: https://github.com/localpath-csi/localpath-csi/releases/download/@VERSION@/kubectl-localpath_darwin_arm64.tar.gz
      sha256: "@darwin_arm64@"
      bin: kubectl-localpath
    - selector:
        matchLabels: {os: windows, arch: amd64}
      uri: https://github.com/localpath-csi/localpath-csi/releases/download/@VERSION@/kubectl-localpath_windows_amd64.tar.gz
      sha256: "@windows_amd64@"
      bin: kubectl-localpath.exe
