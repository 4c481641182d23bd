//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// An operation is something that is done to a database's volume while it commits.
type operation struct {
	name       string
	lasts      time.Duration // about; a fault strikes within this time
	spansNodes bool
	prepare    func(*chaos, *database) work
}

// work is one run of an operation. done says what it still waits for.
type work struct {
	begin func()
	done  func() error
	check func()
}

var (
	growing      = operation{"a volume's growth", 500 * time.Millisecond, false, (*chaos).grow}
	snapshotting = operation{"a snapshot", time.Second, false, (*chaos).snapshot}
	restoring    = operation{"a restore", 2 * time.Second, true, (*chaos).restore}
	moving       = operation{"a move", 8 * time.Second, true, (*chaos).move}

	allOperations = []operation{growing, snapshotting, restoring, moving}
)

// takenSnapshot has at least the rows that were acknowledged before it was asked for, and at most those soon after it
// was ready.
type takenSnapshot struct {
	name, size  string
	least, most int64
}

func (c *chaos) grow(db *database) work {
	const step = 64
	before := dfSize(c.Scenario, db.Pod, "/"+db.name)
	db.mebibytes += step
	return work{
		begin: func() { c.Request(db.name, db.size()) },
		done: func() error {
			if status := c.Claim(db.name).Status; !status.Capacity.Storage().Equal(resource.MustParse(db.size())) {
				return fmt.Errorf("%s has %s, and the conditions %v", db.name, status.Capacity.Storage(),
					status.Conditions)
			}
			return nil
		},
		check: func() {
			c.WaitPostgres(db.Pod)
			if db.class != harness.ShippedClass {
				between(c.t, "the growth that df shows", dfSize(c.Scenario, db.Pod, "/"+db.name)-before,
					step*mebibyte/2, 2*step*mebibyte)
			}
			c.survived["volume grown under PostgreSQL"]++
		},
	}
}

func (c *chaos) snapshot(db *database) work {
	db.snapshots++
	taken := takenSnapshot{name: fmt.Sprintf("%s-copy%d", db.name, db.snapshots), size: db.size()}
	return work{
		begin: func() {
			taken.least = db.commits.Acknowledged()
			c.CreateSnapshot(taken.name, db.name, harness.ShippedSnapshotClass)
		},
		done: func() error {
			status, err := c.Client.CoreV1().RESTClient().Get().AbsPath("/apis/snapshot.storage.k8s.io/v1").
				Namespace(c.Namespace).Resource("volumesnapshots").Name(taken.name).DoRaw(c.Ctx)
			if err == nil && !strings.Contains(string(status), `"readyToUse":true`) {
				err = fmt.Errorf("it is %s", status)
			}
			return err
		},
		check: func() {
			taken.most = db.commits.WaitMore(1)
			db.unchecked = append(db.unchecked, taken)
		},
	}
}

// restore starts a server on the oldest snapshot that has not been checked. It leaves their deletion under way, for the
// next fault to find.
func (c *chaos) restore(db *database) work {
	if len(db.unchecked) == 0 {
		c.finish(c.snapshot(db))
	}
	from, on := db.unchecked[0], c.nodes[c.random.IntN(len(c.nodes))]
	db.unchecked = db.unchecked[1:]
	return work{
		begin: func() {
			c.CreateClaim(from.name, harness.Class(db.class), harness.Size(from.size), harness.FromSnapshot(from.name))
			c.CreatePod(from.name, c.PostgresOn(from.name), harness.On(on))
		},
		done: func() error {
			if phase := c.Claim(from.name).Status.Phase; phase != corev1.ClaimBound {
				return fmt.Errorf("%s is %s", from.name, phase)
			}
			return nil
		},
		check: func() {
			between(c.t, "the rows of "+from.name, db.check(c.t, c.WaitPostgres(from.name), from.least),
				from.least, from.most)
			kubectl(c.Scenario, "--namespace", c.Namespace, "delete", "pod,persistentvolumeclaim,volumesnapshot",
				from.name, "--wait=false")
			c.survived["snapshot of a committing PostgreSQL restored, and passed by pg_amcheck"]++
		},
	}
}

func (c *chaos) move(db *database) work {
	from := c.WaitVolume(db.name)
	to := c.other(from.Node)
	var name string
	var status movestore.Summary
	return work{
		begin: func() {
			var err error
			name, err = c.moves.Begin(c.Ctx,
				movestore.Spec{From: from.Node.Name, To: to.Name, Volumes: []*corev1.PersistentVolume{from.PV}})
			c.Must(err)
		},
		done: func() (err error) {
			if status, err = c.moves.Get(c.Ctx, name); err == nil && !status.Ended() {
				err = fmt.Errorf("it is at %+v", status)
			}
			return err
		},
		check: func() {
			c.Must(c.moves.DeleteEnded(c.Ctx, name))
			// as it should, if a slow machine keeps a node away for long
			if strings.HasPrefix(status.Reason, "it waited") {
				equal(c.t, "the node of "+db.name+" after its move was undone", c.home(db).Name, from.Node.Name)
				return
			}
			equal(c.t, "why the move of "+db.name+" failed", status.Reason, "")
			equal(c.t, "the node of "+db.name, c.home(db).Name, to.Name)
			db.check(c.t, c.WaitPostgres(db.Pod), db.commits.Acknowledged())
			c.survived["volume moved under PostgreSQL"]++
		},
	}
}
