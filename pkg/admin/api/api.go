// Package api is the JSON that a node's admin socket serves and its subcommands print. It builds on every system.
// Fields may be added, and are never renamed or removed.
package api

import (
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The states of a Disk.
const (
	DiskOnline   = "online"
	DiskDraining = "draining" // no longer configured: it serves its volumes and gets no new ones
	DiskOffline  = "offline"
)

// Disk is one of a node's disks.
type Disk struct {
	Path     string        `json:"path"`
	ID       volume.DiskID `json:"id,omitempty"`
	State    string        `json:"state"`
	Size     int64         `json:"sizeBytes"`
	Free     int64         `json:"freeBytes"`
	Reserved int64         `json:"reservedBytes"`
	Room     int64         `json:"roomBytes"` // that hard volumes may still reserve
	Volumes  int           `json:"volumes"`
	Purges   int           `json:"pendingPurges"`
	Problems []string      `json:"problems,omitempty"`
}

// Volume is one of a node's volumes.
type Volume struct {
	ID         volume.ID      `json:"id"`
	Name       string         `json:"name"`
	Claim      volume.Claim   `json:"claim,omitzero"`
	Disk       string         `json:"disk"`
	Path       string         `json:"path"`
	Backend    volume.Backend `json:"backend"`
	Size       int64          `json:"sizeBytes"`
	Used       int64          `json:"usedBytes"`
	UsedInodes int64          `json:"usedInodes"`
	Since      time.Time      `json:"since"`
}

// Inventory is what lies on a node's online disks.
type Inventory struct {
	Volumes []Volume `json:"volumes"`
	// Strays are the paths that belong to no volume.
	Strays []string `json:"strays,omitempty"`
}
