//go:build bench

package bench

import (
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

var (
	standbyAge   = time.Duration(size("BENCH_STANDBY_SECONDS", 60, 10)) * time.Second
	standbyTurns = size("BENCH_STANDBY_TURNS", 2, 1)
	roundsInTurn = size("BENCH_STANDBY_ROUNDS", 2, 1)
	// Asking the driver takes some of the cores too, so it is also asked while there is no standby.
	askEvery = max(standbyAge/20, time.Second)
)

func BenchmarkClusterStandbyExt4(b *testing.B) { comparePgbench(b, "ext4") }
func BenchmarkClusterStandbyXFS(b *testing.B)  { comparePgbench(b, "xfs") }

// comparePgbench gives one volume a standby and takes it away in turns, while pgbench runs throughout.
func comparePgbench(b *testing.B, fsType string) {
	d := startLoadedDatabase(b, fsType)
	sharing := fmt.Sprintf("both nodes share %d cores and a disk", runtime.NumCPU())
	b.Log(sharing + ", so the standby's own work slows pgbench too")
	b.Log("a trial's figure is the time for each transaction")
	took := takeTurns(b, standbyTurns, d.withoutStandby, d.withStandby)

	speed := took[0].Seconds() / took[1].Seconds()
	perSecond := func(each time.Duration) string { return fmt.Sprintf("%.0f tps", 1/each.Seconds()) }
	report = append(report, row{
		fmt.Sprintf("pgbench, %d MiB on %s, standby: %gs (%s)", postgresMiB, fsType, standbyAge.Seconds(), sharing),
		perSecond(took[1]), "no standby " + perSecond(took[0]), fmt.Sprintf("%.2fx", speed), ">= 0.9x",
		verdict(speed >= 0.9),
	})
	reportUnder(fmt.Sprintf("Time paused on %s, in %d rounds", fsType, standbyTurns*roundsInTurn),
		100*d.pausedSeconds/d.watched.Seconds(), 1, "%")
	reportUnder(fmt.Sprintf("Greatest age of the standby on %s, asked every %s", fsType, short(askEvery)),
		d.greatestAge, standbyAge.Seconds(), "s")
}

// loadedDatabase is PostgreSQL under pgbench, and what has been seen of its standby.
type loadedDatabase struct {
	*lab
	db             *harness.Postgres
	primary, other *harness.Node

	watched                    time.Duration
	pausedSeconds, greatestAge float64
}

func startLoadedDatabase(b *testing.B, fsType string) *loadedDatabase {
	const mebibytesPerScale = 15
	d := &loadedDatabase{lab: startLab(b)}
	claimMiB := 2*postgresMiB + 1024
	addNode := func() *harness.Node {
		node := d.NewNode(harness.NodeConfig{})
		node.NewDisk(fsType, fmt.Sprintf("%dM", 4*claimMiB)).MountAtBoot(harness.DefaultDisk)
		node.Boot()
		node.WaitDriver()
		return node
	}
	d.primary, d.other = addNode(), addNode()
	d.CreateClaim("db", harness.SelectedNode(d.primary), harness.Size(fmt.Sprintf("%dMi", claimMiB)))
	// The standby goes only where the pod may run.
	d.cordonSharedNodes()
	d.RunStatefulPod("db", d.PostgresOn("db", "max_wal_size=1GB", "min_wal_size=80MB"), // PostgreSQL's defaults
		harness.Tolerate(d.primary), harness.Tolerate(d.other))
	d.db = d.WaitPostgres("db-0")
	d.Exec("db-0", `pgbench --initialize --quiet --scale="$1"`, strconv.Itoa(max(1, postgresMiB/mebibytesPerScale)))
	d.db.Query("checkpoint")
	d.Exec("db-0", `pgbench --client=4 --time=86400 >/tmp/pgbench.log 2>&1 &`)
	time.Sleep(loadTime)
	return d
}

func (l *lab) cordonSharedNodes() {
	for _, node := range l.nodes {
		_, err := l.Kubectl("cordon", node.Name)
		l.Must(err)
		l.Cleanup(func() {
			_, err := l.Kubectl("uncordon", node.Name)
			l.Must(err)
		})
	}
}

func (d *loadedDatabase) setStandby(value string) {
	_, err := d.Kubectl("--namespace", d.Namespace, "annotate", "--overwrite", "pvc/db",
		harness.DriverName+"/standby="+value)
	d.Must(err)
}

func (d *loadedDatabase) withoutStandby() time.Duration {
	d.setStandby("never")
	d.Eventually("the rounds to end", func() error {
		if _, err := d.Standby("db"); err == nil {
			return errors.New("there is a standby")
		}
		return nil
	})
	time.Sleep(loadTime) // for the other node to give its copy up
	return d.perTransaction(func() {
		for start := time.Now(); time.Since(start) < standbyAge; time.Sleep(askEvery) {
			_, _ = d.Standby("db") // only for its cost
		}
	})
}

// withStandby measures from the end of one round to the end of another, so that rounds have their true share of the
// time. The first copy is left out.
func (d *loadedDatabase) withStandby() time.Duration {
	last, err := d.Standby("db")
	if err != nil || last.Instant.IsZero() {
		d.setStandby(standbyAge.String())
		last = d.WaitStandby("db")
	}
	if last.Node != d.other.Name {
		d.b.Fatalf("the standby is on %s, want %s", last.Node, d.other.Name)
	}
	return d.perTransaction(func() {
		d.watched += timed(func() {
			for range roundsInTurn {
				last = d.awaitRound(last)
			}
		})
	})
}

// awaitRound counts a pause with the time that follows it, since the driver rests longer after a long one. The pauses
// of rounds that fail count too.
func (d *loadedDatabase) awaitRound(last nodeapi.Standby) nodeapi.Standby {
	for start := time.Now(); time.Since(start) < patience; {
		time.Sleep(askEvery)
		now, err := d.Standby("db")
		d.Must(err)
		d.greatestAge = max(d.greatestAge, now.AgeSeconds)
		if now.RoundSeconds != last.RoundSeconds {
			d.pausedSeconds += last.PausedSeconds
			d.b.Logf("a round took %.3g s, paused for %.3g s and sent %s %s", now.RoundSeconds, now.PausedSeconds,
				shortBytes(now.SentBytes), now.Problem)
		}
		if now.Instant.After(last.Instant) {
			return now
		}
		last = now
	}
	d.b.Fatalf("no round has ended in %s: %+v", patience, last)
	return last
}

// perTransaction is the time that wait takes, divided by the transactions that pgbench has made meanwhile.
func (d *loadedDatabase) perTransaction(wait func()) time.Duration {
	read := func() (transaction, microseconds int64) {
		_, err := fmt.Sscanf(d.db.Query("select txid_current(), (extract(epoch from now()) * 1e6)::bigint"), "%d|%d",
			&transaction, &microseconds)
		d.Must(err)
		return transaction, microseconds
	}
	first, start := read()
	wait()
	last, end := read()
	if log := d.Exec("db-0", "grep -i -e abort -e error /tmp/pgbench.log || true"); log != "" || last <= first+1 {
		d.b.Fatalf("pgbench has stopped: %s", log)
	}
	return time.Duration(end-start) * time.Microsecond / time.Duration(last-first)
}
