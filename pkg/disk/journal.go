package disk

import (
	"errors"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const journalDir = "journal"

// EnsureJournal opens a standby's journal, which lies in its history. Unlike the rest of that it is no cache, so the
// way to it is durable.
func (d *Disk) EnsureJournal(id volume.ID) (*linux.Dir, error) {
	history, err := d.EnsureHistory(id)
	if err != nil {
		return nil, err
	}
	defer history.Close()
	journal, err := history.EnsureSub(journalDir, 0o700)
	if err != nil {
		return nil, err
	}
	// A driver that was killed may have changed them, and not synced.
	all, err := d.meta.Sub(historyDir)
	if err == nil {
		err = errors.Join(journal.Sync(), history.Sync(), all.Sync(), d.meta.Sync())
		all.Close()
	}
	if err != nil {
		journal.Close()
		return nil, err
	}
	return journal, nil
}

// SyncRecords makes durable what a driver that was killed has left of an Update.
func (d *Disk) SyncRecords() error { return d.volumes.Sync() }
