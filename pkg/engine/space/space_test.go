package space

import (
	"errors"
	"fmt"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const mebibyte = 1 << 20

// newAccounts gives two disks that are online on one small filesystem.
func newAccounts(t *testing.T) (accounts [2]*Account) {
	base := testenv.NewFilesystem(t, "ext4", 128*mebibyte).Path
	host, err := linux.OpenDir("/", nil)
	testenv.Must(t, err)
	t.Cleanup(func() { host.Close() })
	var all Filesystems
	for i := range accounts {
		d, err := disk.Open(host, fmt.Sprint(base, "/", i), disk.Options{})
		testenv.Must(t, err)
		t.Cleanup(d.Close)
		accounts[i] = all.NewAccount(catalog.Load(catalog.Node{Backends: builtin.All()}, d, nil), 1, 0)
		accounts[i].Join()
	}
	return accounts
}

func (a *Account) claim(t *testing.T, v volume.Volume) *volume.Volume {
	v.ID, v.Path, v.State = volume.NewID(a.disk.ID(), "v"), "v", volume.Creating
	testenv.Must(t, a.catalog.Claim(&v))
	return &v
}

func TestDisksOnOneFilesystemShareItsRoomWhileTheyAreOnline(t *testing.T) {
	accounts := newAccounts(t)
	before := accounts[0].HardRoom(0)
	accounts[1].claim(t, volume.Volume{Backend: volume.Image, Size: 32 * mebibyte})
	if got := before - accounts[0].HardRoom(0); got != 32*mebibyte {
		t.Errorf("a reservation on the other disk took %d bytes", got)
	}
	accounts[1].Leave()
	if got := accounts[0].HardRoom(0); got != before {
		t.Errorf("the room is %d, want %d", got, before)
	}
}

func TestAGrantNeverGivesWhatIsReserved(t *testing.T) {
	accounts := newAccounts(t)
	a := accounts[0]
	accounts[1].claim(t, volume.Volume{Backend: volume.Image, Size: a.HardRoom(0) - 16*mebibyte})
	g := &Grant{Account: a, Draft: a.claim(t, volume.Volume{Backend: volume.Dir})}
	if err := g.Reserve(16*mebibyte, false); !errors.Is(err, volume.ErrNoSpace) {
		t.Errorf("got %v", err)
	}
	testenv.Must(t, g.Reserve(10*mebibyte, false))
	if room := a.HardRoom(0); room != 6*mebibyte {
		t.Errorf("%d bytes are left beside the grant", room)
	}
	g.End()
	if room := a.HardRoom(0); room != 16*mebibyte {
		t.Errorf("%d bytes are left after the grant", room)
	}
}
