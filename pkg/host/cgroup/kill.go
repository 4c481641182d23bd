package cgroup

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// killPending finds bit 8, which is SIGKILL's, in a process's status.
var killPending = regexp.MustCompile(`(?m)^(?:Sig|Shd)Pnd:\s+[0-9a-f]*[13579bdf][0-9a-f]{2}$`)

// Kill sends SIGKILL to every process in and below the group. Call it until it finds the group empty.
// Under version 1, where a frozen process cannot die, it leaves the groups thawed. It needs the host's PID namespace.
func (g *Group) Kill() (empty bool, err error) {
	if !g.v1 {
		if empty, err := g.hasLine("cgroup.events", "populated 0"); empty || err != nil {
			return empty, err
		}
		if err := g.write("cgroup.kill", "1"); !IsGone(err) { // Linux has it from 5.14
			return false, err
		}
	}
	signalled, err := g.processes()
	if err != nil {
		return false, err
	}
	for _, pid := range signalled {
		if err := unix.Kill(pid, unix.SIGKILL); err != nil && !errors.Is(err, unix.ESRCH) {
			return false, fmt.Errorf("kill process %d: %w", pid, err)
		}
	}
	if !g.v1 {
		return false, nil
	}
	left, err := g.processes()
	if err != nil || len(left) == 0 {
		return err == nil, err
	}
	for _, pid := range left {
		if _, doomed := slices.BinarySearch(signalled, pid); !doomed {
			return false, nil // a thaw would let this one run
		}
	}
	return false, g.each(func(below *Group) error { return below.SetFrozen(false) })
}

// LetKilledDie takes the processes that someone has killed out of a frozen group of version 1, in which they cannot
// die. They run no more of their program, and the others stay frozen.
func (g *Group) LetKilledDie(host *linux.Dir) error {
	if !g.v1 {
		return nil
	}
	pids, err := g.processes()
	for _, pid := range pids {
		if status, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/status"); !killPending.Match(status) {
			continue
		}
		if moveErr := move(host, mountPoint+"/freezer", pid, ""); !errors.Is(moveErr, unix.ESRCH) {
			err = errors.Join(err, moveErr)
		}
	}
	return err
}

// processes lists those in and below the group, in order.
func (g *Group) processes() (pids []int, err error) {
	err = g.each(func(below *Group) error {
		text, err := below.dir.ReadFile("cgroup.procs", maxFileBytes)
		if errors.Is(err, unix.EOPNOTSUPP) { // a group of threads, whose processes an ancestor lists
			return nil
		}
		for field := range strings.FieldsSeq(string(text)) {
			if pid, _ := strconv.Atoi(field); pid > 0 { // 0 is one outside the caller's PID namespace
				pids = append(pids, pid)
			}
		}
		return err
	})
	slices.Sort(pids)
	return pids, err
}

// each visits the group and all below it, however deep.
func (g *Group) each(visit func(*Group) error) error {
	if err := visit(g); err != nil {
		return IgnoreGone(err)
	}
	names, err := g.children()
	if err != nil {
		return IgnoreGone(err)
	}
	for _, name := range names {
		dir, err := g.dir.Enter(name)
		if err == nil {
			err = (&Group{dir: dir, v1: g.v1}).each(visit)
			dir.Close()
		}
		if IgnoreGone(err) != nil {
			return err
		}
	}
	return nil
}
