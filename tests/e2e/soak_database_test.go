//go:build e2e

package e2e

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/tests/harness"
	"github.com/localpath-csi/localpath-csi/tests/soak"
)

// chaos is PostgreSQL StatefulSets on two nodes of their own, which commit rows whatever is done to them.
type chaos struct {
	*harness.Scenario
	t         *testing.T
	random    *rand.Rand
	nodes     []*harness.Node
	databases []*database
	moves     movestore.Store
	upgrades  int
	survived  map[string]int
}

type database struct {
	*harness.Postgres
	name, class string // the name is also its claim's
	mebibytes   int
	commits     *harness.Committer
	snapshots   int
	unchecked   []takenSnapshot
}

// A trial is a fault that strikes while an operation runs on every database.
type trial struct {
	fault     fault
	operation operation
}

func TestSoakPostgresOutlivesFaults(t *testing.T) {
	s := alone(t)
	c := &chaos{
		Scenario: s, t: t, random: rand.New(rand.NewPCG(uint64(soak.Seed(t)), 0)),
		moves: movestore.New(s.API, harness.DriverNamespace), survived: map[string]int{},
	}
	rounds := c.plan()
	c.startNodes(len(rounds))
	c.startDatabases()

	for _, round := range rounds {
		for _, next := range round {
			c.try(next)
		}
		for _, db := range c.databases {
			for len(db.unchecked) > 0 {
				c.finish(c.restore(db))
			}
		}
	}

	for _, db := range c.databases {
		acknowledged := db.commits.Stop()
		db.check(t, db.Postgres, acknowledged)
		c.survived["PostgreSQL row acknowledged meanwhile, and there at the end"] += int(acknowledged)
	}
	kubectl(s, "--namespace", s.Namespace, "delete", "statefulsets,persistentvolumeclaims", "--all")
	asAdmin(t, s).run("trash", "purge", "--all", "--yes") // the copies that moves have left
	waitNothingLeft(s, c.nodes...)
	for _, row := range slices.Sorted(maps.Keys(c.survived)) {
		soak.Survived(t, row, c.survived[row])
	}
}

// plan gives the trials of each round. A long round has every fault once and every operation, and four rounds have
// every pair.
func (c *chaos) plan() (rounds [][]trial) {
	if !soak.Long() {
		return [][]trial{
			c.shuffled([]trial{
				{
					driverKill, snapshotting,
				}, {nodeCrash, restoring}, {outageAndDriverKill, moving}, {controllerKill, growing},
			}),
		}
	}
	rounds = make([][]trial, number(c.Scenario, cmp.Or(os.Getenv("SOAK_ROUNDS"), "2")))
	offset := c.random.IntN(len(allOperations))
	for place, f := range allFaults {
		for i := range rounds {
			rounds[i] = append(rounds[i], trial{f, f.during[(offset+place+i)%len(f.during)]})
		}
	}
	for _, round := range rounds {
		c.shuffled(round)
	}
	return rounds
}

func (c *chaos) shuffled(trials []trial) []trial {
	c.random.Shuffle(len(trials), func(i, j int) { trials[i], trials[j] = trials[j], trials[i] })
	return trials
}

// startNodes gives one node a disk with reflinks, and one a disk without.
func (c *chaos) startNodes(rounds int) {
	if soak.Long() {
		c.Reinstall(c.Manifest()) // undoes the upgrades, once these nodes have gone
	}
	for _, fsType := range []string{"xfs", "ext4"} {
		node := c.NewNode(harness.NodeConfig{NoBackOff: true})
		node.NewDisk(fsType, fmt.Sprintf("%dG", 6+4*rounds)).MountAtBoot(harness.DefaultDisk)
		node.Boot()
		c.nodes = append(c.nodes, node)
	}
	for _, node := range c.nodes {
		node.WaitDriver()
	}
}

func (c *chaos) startDatabases() {
	// XFS grows while mounted on any kernel.
	image := c.CreateClass(harness.Parameters(map[string]string{
		"sizeLimit": "hard", "backend": "image", "fstype": "xfs",
	}))
	c.databases = []*database{{name: "hard", class: image, mebibytes: 384}}
	if soak.Long() {
		c.databases = append(c.databases, &database{name: "soft", class: harness.ShippedClass, mebibytes: 384})
	}
	home := c.nodes[c.random.IntN(len(c.nodes))]
	for _, db := range c.databases {
		c.CreateClaim(db.name, harness.Class(db.class), harness.Size(db.size()), harness.SelectedNode(home))
		c.RunStatefulPod(db.name, c.PostgresOn(db.name), harness.Tolerate(c.nodes[0]), harness.Tolerate(c.nodes[1]))
		db.Postgres = c.WaitPostgres(db.name + "-0")
		db.Query(fmt.Sprintf("create table identity as select '%s' as name", db.name))
		db.Nodes, db.Rest = c.nodes, 20*time.Millisecond
		db.commits = db.StartCommitting()
	}
	c.waitCommits()
}

func (c *chaos) try(next trial) {
	start, victim := time.Now(), c.home(c.databases[0])
	if elsewhere := c.random.IntN(2) == 0; elsewhere && next.operation.spansNodes {
		victim = c.other(victim)
	}
	delay := time.Duration(c.random.Int64N(int64(next.operation.lasts)))
	c.t.Logf("%s, %v into %s, with %s as the node to strike", next.fault.name, delay.Round(time.Millisecond),
		next.operation.name, victim.Name)

	strike := next.fault.aim(c, victim)
	var all []work
	for _, db := range c.databases {
		all = append(all, next.operation.prepare(c, db))
	}
	for _, w := range all {
		w.begin()
	}
	time.Sleep(delay)
	unfinished := 0
	for _, w := range all {
		if w.done() != nil {
			unfinished++
		}
	}
	strike()
	for _, w := range all {
		c.Eventually(next.operation.name+" to end", w.done)
	}
	c.waitCommits()
	for _, w := range all {
		w.check()
	}
	c.survived[next.fault.name]++
	c.survived["fault in the middle of "+next.operation.name] += unfinished
	c.t.Logf("it struck %d of %d before their end, and all took %v", unfinished, len(all),
		time.Since(start).Round(time.Second))
}

// finish runs an operation with no fault.
func (c *chaos) finish(w work) {
	w.begin()
	c.Eventually("an operation to end", w.done)
	w.check()
}

func (c *chaos) waitCommits() {
	for _, db := range c.databases {
		db.commits.WaitMore(10)
	}
}

func (c *chaos) home(db *database) *harness.Node { return c.WaitVolume(db.name).Node }

func (c *chaos) other(node *harness.Node) *harness.Node {
	return c.nodes[1-slices.Index(c.nodes, node)]
}

func (db *database) size() string { return fmt.Sprintf("%dMi", db.mebibytes) }

// check fails unless server has this database and no other, sound and with the acknowledged rows. It gives their
// number.
func (db *database) check(t *testing.T, server *harness.Postgres, acknowledged int64) int64 {
	t.Helper()
	equal(t, "the database in "+server.Pod, server.Query("select name from identity"), db.name)
	return server.Check(acknowledged)
}
