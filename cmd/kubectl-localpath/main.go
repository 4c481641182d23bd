// Command kubectl-localpath is `kubectl localpath`: it explains, lists, backs up and repairs the driver's volumes.
package main

import "github.com/localpath-csi/localpath-csi/pkg/plugin"

var version string // set by the build

func main() { plugin.Main(version) }
