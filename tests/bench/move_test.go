//go:build bench

package bench

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

var (
	moveRounds = size("BENCH_MOVES", 3, 1)
	movedMiB   = size("BENCH_MOVED_MIB", 2048, 64)
)

// The pod notes the time when it starts, and when it is told to stop. Before it stops it overwrites a hundredth of each
// file, so that the last pass has all of that to find and send.
const movedPod = `cd /data; echo start $(cut -d' ' -f1 /proc/uptime) >>times
	change() {
		for file in file*; do
			for piece in $(seq 0 9); do
				dd if=/dev/urandom of=$file bs=1k count=$(($1 / 1000)) seek=$((piece * $1 / 10)) \
					conv=notrunc 2>/dev/null
			done
		done
	}
	trap 'echo stop $(cut -d" " -f1 /proc/uptime) >>times; change $1; exit' TERM
	sleep 2147483647 & wait`

// BenchmarkClusterMove moves a StatefulSet's soft volume back and forth, and reads from the pod's own notes how long it
// was down.
func BenchmarkClusterMove(b *testing.B) {
	const files = 8
	kibibytes := strconv.Itoa(movedMiB << 10 / files)
	l := startLab(b)
	l.CreateClaim("data", harness.SelectedNode(l.nodes[0]), harness.Size(fmt.Sprintf("%dMi", movedMiB)))
	l.RunStatefulPod("app", harness.Mount("data"), func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Command = []string{"sh", "-ec", movedPod, "sh", kibibytes}
		pod.Spec.TerminationGracePeriodSeconds = new(int64(60))
	})
	l.Exec("app-0", `for n in $(seq $1); do dd if=/dev/urandom of=/data/file$n bs=1024k count=$(($2 / 1024)) `+
		`conv=fsync 2>/dev/null; done`, strconv.Itoa(files), kibibytes)

	moves := 0
	down := takeTurns(b, moveRounds, func() time.Duration {
		moves++
		b.Logf("the whole move took %s", short(timed(func() {
			command, err := l.PluginCommand(b.Context(), "move", "data", "--namespace", l.Namespace, "--to",
				l.nodes[moves%2].Name, "--node-timeout=1m", "--yes")
			l.Must(err)
			said, err := command.CombinedOutput()
			b.Logf("%s", said)
			l.Must(err)
		})))
		var stopped, started float64
		l.Eventually("the new pod's note", func() error {
			notes, err := l.TryExec("app-0", "tail -n 2 /data/times")
			if err == nil {
				_, err = fmt.Sscanf(strings.Join(strings.Fields(notes), " "), "stop %f start %f", &stopped, &started)
			}
			return err
		})
		return time.Duration((started - stopped) * float64(time.Second))
	})
	reportUnder(fmt.Sprintf("Downtime in a move of %d MiB, of which 1%% changes", movedMiB), down[0].Seconds(), 15, "s")
}
