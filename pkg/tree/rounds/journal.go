package rounds

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A journal is one file for each pass, whose names begin so, and sort in their order.
const passPrefix = "pass-"

// Standby is one member on the standby's node. Nothing else changes it meanwhile.
type Standby interface {
	ID() volume.ID
	// Hard says that its data has room of its own.
	Hard() bool
	State() volume.StandbyCopy
	// Save is durable.
	Save(volume.StandbyCopy) error
	// PeerState is the durable state of a member, or nil if that has been deleted.
	PeerState(volume.ID) (*volume.StandbyCopy, error)
	Journal() *linux.Dir
	// Grant gives room for one round's journal, until end.
	Grant() (reserve func(bytes int64, shared bool) error, end func(), _ error)
	Read(use func(tree.Place) error) error
	// Write syncs what write has written. With limited set it may refuse room.
	Write(ctx context.Context, limited bool, write func(tree.Place, mirror.Options) error) error
}

func passesOf(s Standby) ([]string, error) {
	names, err := s.Journal().Names()
	names = slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, passPrefix) })
	slices.Sort(names)
	return names, err
}

// openJournal is what one round has written of a member.
type openJournal struct {
	passes  int
	reserve func(bytes int64, shared bool) error
	end     func()
}

func (j *openJournal) lastPass() string { return fmt.Sprintf("%s%06d", passPrefix, j.passes) }

func (j *openJournal) addPass(s Standby, from io.Reader) error {
	name := j.lastPass()
	return s.Journal().Change("write", name, func() error {
		file, err := s.Journal().Open(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
		if err != nil {
			return err
		}
		_, err = io.CopyBuffer(reserving{file, j.reserve}, from, make([]byte, compressedBlock))
		return cmp.Or(err, file.Sync(), file.Close())
	})
}

// seal also asks for the room to apply the journal, since from then on there is no way back to the last generation.
func (j *openJournal) seal(s Standby, bytes int64) error {
	if err := s.Journal().Sync(); err != nil {
		return err
	}
	if s.Hard() {
		return j.checkImageFits(s)
	}
	return j.reserve(max(bytes, 0), false)
}

// checkImageFits is for a primary whose image has grown, and whose record has yet to.
func (j *openJournal) checkImageFits(s Standby) error {
	file, err := s.Journal().Open(j.lastPass(), os.O_RDONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	size, err := stream.ImageBytes(decompress(file))
	if err != nil || size == 0 {
		return err
	}
	return s.Read(func(to tree.Place) error {
		stat, err := to.Dir.Stat(to.Name)
		if err == nil && stat.Size < size {
			return volume.ErrBusy.Errorf("the volume is growing, and its standby is to grow first")
		}
		return err
	})
}

func clearJournal(s Standby) error {
	passes, err := passesOf(s)
	for _, name := range passes {
		err = errors.Join(err, s.Journal().Unlink(name))
	}
	if err != nil || len(passes) == 0 {
		return err
	}
	return s.Journal().Sync() // or a power cut could bring them back, into the next round
}

// Settle finishes or drops the round that a standby was in. It then holds its Whole generation, if it has one.
func Settle(ctx context.Context, s Standby) error {
	state := s.State()
	if state.Next == nil {
		return clearJournal(s)
	}
	if !state.Applying {
		if all, err := allHaveNext(s, state.Next); err != nil {
			return err
		} else if !all {
			return dropTo(s, state.Whole)
		}
	}
	passes, err := passesOf(s)
	if state.Applying = true; err == nil && len(passes) > 0 {
		err = s.Save(state)
	}
	if err != nil {
		return err
	}
	// A pass can be applied again, but not after the next one has begun.
	for _, name := range passes {
		if err := applyPass(ctx, s, name); err != nil {
			return err
		}
		if err := cmp.Or(s.Journal().Unlink(name), s.Journal().Sync()); err != nil {
			return err
		}
	}
	return s.Save(volume.StandbyCopy{Whole: state.Next})
}

func dropTo(s Standby, whole *volume.Generation) error {
	if err := s.Save(volume.StandbyCopy{Whole: whole}); err != nil {
		return err
	}
	return clearJournal(s)
}

func allHaveNext(s Standby, next *volume.Generation) (bool, error) {
	is := func(g *volume.Generation) bool { return g != nil && g.ID == next.ID }
	for _, id := range next.Group {
		if peer, err := s.PeerState(id); err != nil || peer != nil && !is(peer.Next) && !is(peer.Whole) {
			return false, err
		}
	}
	return true, nil
}

func applyPass(ctx context.Context, s Standby, name string) error {
	file, err := s.Journal().Open(name, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	whole := func() io.Reader { return decompress(io.NewSectionReader(file, 0, 1<<62)) }
	return s.Write(ctx, false, func(to tree.Place, options mirror.Options) error {
		if err := stream.ReplayRemovals(ctx, whole(), to); err != nil {
			return err
		}
		return stream.Replay(ctx, whole(), to, options)
	})
}
