//go:build bench

package bench

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

var (
	pauseRounds = size("BENCH_PAUSES", 3, 1)
	postgresMiB = size("BENCH_POSTGRES_MIB", 1024, 30)
	loadTime    = time.Duration(size("BENCH_LOAD_SECONDS", 10, 1)) * time.Second
)

// BenchmarkClusterCopyPause reads from the driver's log how long each snapshot held a PostgreSQL under pgbench.
// It does the same for scheduled snapshots, which are captured as backups are.
func BenchmarkClusterCopyPause(b *testing.B) {
	const mebibytesPerScale = 15
	l := startLab(b, (*harness.Cluster).UseSnapshots)
	node := l.nodes[0]
	b.Logf("the volume is on %s", node.Run(`findmnt --noheadings --output FSTYPE --target "$1"`, harness.DefaultDisk))
	l.CreateClaim("db", harness.Size(fmt.Sprintf("%dMi", 2*postgresMiB+1024)))
	// PostgreSQL's defaults
	l.CreatePod("db", l.PostgresOn("db", "max_wal_size=1GB", "min_wal_size=80MB"), harness.On(node))
	db := l.WaitPostgres("db")
	l.Exec("db", `pgbench --initialize --quiet --scale="$1"`, strconv.Itoa(max(1, postgresMiB/mebibytesPerScale)))
	db.Query("checkpoint")
	b.Logf("the database holds %s, and the volume %s", db.Query("select pg_size_pretty(pg_database_size('postgres'))"),
		l.Exec("db", "du -sh /db | cut -f1"))
	l.Exec("db", `pgbench --client=4 --time="$1" >/tmp/pgbench.log 2>&1 &`, strconv.Itoa(int(patience.Seconds())))

	committed := func() string { return db.Query("select count(*) from pgbench_history") }
	var pauses []time.Duration
	takeTurns(b, pauseRounds, func() time.Duration {
		time.Sleep(loadTime)
		took := timed(func() { l.TakeSnapshot("instant", "db") })
		before := committed()
		pauses = append(pauses, l.lastPause(node, copiedLine))
		l.DeleteSnapshot("instant")
		if committed() == before {
			b.Fatalf("pgbench has stopped: %s", l.Exec("db", "cat /tmp/pgbench.log"))
		}
		return took
	})
	reportUnder(fmt.Sprintf("Longest pause of a %d MiB PostgreSQL under pgbench", postgresMiB),
		slices.Max(pauses).Seconds(), 2, "s")

	pauses = nil
	for range pauseRounds {
		time.Sleep(loadTime)
		_, err := l.Plugin("snapshot", "db", "--namespace", l.Namespace, "--node-timeout=30s")
		l.Must(err)
		pauses = append(pauses, l.lastPause(node, capturedLine))
	}
	reportUnder("Longest pause of the same for a scheduled snapshot", slices.Max(pauses).Seconds(), 2, "s")
}

var (
	copiedLine   = regexp.MustCompile(`"Copied volume".* paused="([^"]+)".*`)
	capturedLine = regexp.MustCompile(`"Made a snapshot".* paused="([^"]+)".*`)
)

func (l *lab) lastPause(node *harness.Node, line *regexp.Regexp) time.Duration {
	log, err := l.Kubectl("--namespace", harness.DriverNamespace, "logs", node.DriverPod().Name, "--container=driver")
	l.Must(err)
	lines := line.FindAllStringSubmatch(log, -1)
	if len(lines) == 0 {
		l.b.Fatalf("the driver logged no copy:\n%s", log)
	}
	last := lines[len(lines)-1]
	l.b.Log(last[0])
	paused, err := time.ParseDuration(last[1])
	l.Must(err)
	if paused == 0 {
		l.b.Fatal("a database that was writing was copied with no pause")
	}
	return paused
}
