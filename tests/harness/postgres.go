package harness

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const (
	// The database appears by a rename, so that a pod which is killed during its first start can start again.
	postgresScript = `if [ ! -d "$PGDATA" ]; then
			rm -rf "$PGDATA.new" ${WALDIR:+"$WALDIR"}
			initdb --pgdata="$PGDATA.new" ${WALDIR:+--waldir="$WALDIR"} --data-checksums --locale=C --auth=trust \
				--no-sync
			echo 'create table numbered (n bigint primary key, hash text unique, filler text)' |
				postgres --single -D "$PGDATA.new" -c exit_on_error=on postgres
			sync -f "$PGDATA.new"
			mv "$PGDATA.new" "$PGDATA"
		fi
		exec postgres -c listen_addresses= -c unix_socket_directories=/tmp -c jit=off "$@"`
	psql = "psql --no-psqlrc --quiet --no-align --tuples-only --set=ON_ERROR_STOP=1"

	commitRow = `insert into numbered select n, md5(n::text), repeat(md5(n::text), 30)
		from (select coalesce(max(n), 0) + 1 as n from numbered) as next returning n;`
	// Without checkpoints the log alone would mend a torn copy of the tables.
	rowsPerCheckpoint = 25
	// answerPatience gives up a session whose node has gone silent.
	answerPatience = time.Minute
	reconnectAfter = time.Second
)

// PostgresOn has a pod run PostgreSQL on a claim of 256Mi or more, with settings such as "shared_buffers=1GB".
// It makes a database if the claim has none. For a StatefulSet, use it with NewPod.
func (s *Scenario) PostgresOn(claim string, settings ...string) PodOption {
	s.t.Helper()
	s.NeedLab("it loads PostgreSQL's image")
	s.lab.postgresLoad.Do(func() { s.lab.postgresErr = s.loadPostgres() })
	if err := s.lab.postgresErr; err != nil {
		s.t.Fatalf("%v: run 'tests/lab/setup postgres'", err)
	}
	command := []string{"sh", "-ec", postgresScript, "sh"}
	for _, setting := range append([]string{"max_wal_size=64MB", "min_wal_size=32MB"}, settings...) {
		command = append(command, "-c", setting)
	}
	return func(pod *corev1.Pod) {
		Mount(claim)(pod)
		container := &pod.Spec.Containers[0]
		container.Image, container.Command = "lab/postgres:1", command
		container.Env = []corev1.EnvVar{
			{Name: "PGDATA", Value: "/" + claim + "/postgres"}, {Name: "PGHOST", Value: "/tmp"},
		}
		container.SecurityContext = &corev1.SecurityContext{RunAsUser: new(int64(999)), RunAsGroup: new(int64(999))}
	}
}

// LogOn, after PostgresOn, puts the write-ahead log on a claim of its own.
func LogOn(claim string) PodOption {
	return func(pod *corev1.Pod) {
		Mount(claim)(pod)
		container := &pod.Spec.Containers[0]
		container.Env = append(container.Env, corev1.EnvVar{Name: "WALDIR", Value: "/" + claim + "/log"})
	}
}

func (s *Scenario) loadPostgres() error {
	cache, err := os.UserCacheDir()
	if err != nil {
		return err
	}
	return s.LoadImages(filepath.Join(cache, "localpath-csi/images/postgres/postgres.tar"))
}

// Postgres is the server in whichever pod has a name, so it outlasts the pod's replacement.
type Postgres struct {
	Pod string
	// Nodes, if set, are where the pod may run. A Committer then reaches it there, and needs no API server.
	Nodes []*Node
	// Rest is how long a Committer waits after each row.
	Rest time.Duration

	s *Scenario
}

// RunPostgres runs PostgreSQL in a pod that is named as its claim, and waits until it answers.
func (s *Scenario) RunPostgres(claim string, options ...PodOption) *Postgres {
	s.t.Helper()
	s.CreatePod(claim, append([]PodOption{s.PostgresOn(claim)}, options...)...)
	return s.WaitPostgres(claim)
}

// WaitPostgres waits until a pod that was made with PostgresOn answers.
func (s *Scenario) WaitPostgres(pod string) *Postgres {
	s.t.Helper()
	s.WaitRunning(pod)
	s.Eventually("PostgreSQL in pod "+pod, func() error {
		_, err := s.TryExec(pod, psql+" --command='select 1'")
		if err != nil {
			log, _ := s.Kubectl("--namespace", s.Namespace, "logs", "--tail=15", pod)
			return fmt.Errorf("%w\nits log ends:\n%s", err, log)
		}
		return nil
	})
	return &Postgres{Pod: pod, s: s}
}

// Query runs SQL and gives its rows, with | between the columns.
func (p *Postgres) Query(sql string) string {
	p.s.t.Helper()
	return p.s.Exec(p.Pod, psql+` --command="$1"`, sql)
}

// Check fails the test unless the rows are 1 to some number with no gap, that number is at least acknowledged,
// and pg_amcheck finds every table and index sound. It gives the number.
func (p *Postgres) Check(acknowledged int64) (rows int64) {
	p.s.t.Helper()
	var last, whole int64
	_, err := fmt.Sscanf(p.Query(`select count(*), coalesce(max(n), 0),
		count(*) filter (where n > 0 and hash = md5(n::text) and filler = repeat(hash, 30)) from numbered`), "%d|%d|%d",
		&rows, &last, &whole)
	p.s.Must(err)
	if rows != last || rows != whole || rows < acknowledged {
		p.s.t.Fatalf("%s has %d rows, %d of them whole, up to number %d; %d were acknowledged", p.Pod, rows, whole,
			last, acknowledged)
	}
	p.s.Exec(p.Pod, "pg_amcheck --install-missing --heapallindexed")
	return rows
}

// Committer commits numbered rows, one at a time. It runs in the test's process, so what it knows to be
// acknowledged survives whatever happens to the pod or its node.
type Committer struct {
	p            *Postgres
	acknowledged atomic.Int64
	// lost says that a number was given out twice, and broke why the last session ended.
	lost, broke atomic.Pointer[error]
	stop        func()
}

// StartCommitting commits rows until Stop or the end of the test, and connects again whenever it must.
func (p *Postgres) StartCommitting() *Committer {
	ctx, cancel := context.WithCancel(p.s.Ctx)
	var running sync.WaitGroup
	c := &Committer{p: p, stop: func() { cancel(); running.Wait() }}
	c.broke.Store(new(errors.New("no session has ended")))
	running.Go(func() {
		for ; ctx.Err() == nil && c.lost.Load() == nil; time.Sleep(reconnectAfter) {
			c.broke.Store(new(c.session(ctx)))
		}
	})
	p.s.Cleanup(c.stop)
	return c
}

func (c *Committer) session(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	silence := time.AfterFunc(answerPatience, cancel)
	defer silence.Stop()

	enter, err := c.p.entrance()
	if err != nil {
		return err
	}
	// No 2>&1 in the pod: containerd closes the input as soon as either output is closed.
	cmd := exec.CommandContext(ctx, c.p.s.lab.script, append(enter, "sh", "-c", "exec "+psql)...)
	cmd.Env = c.p.s.lab.environment()
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	cmd.Stderr = cmd.Stdout
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		return err
	}
	defer func() { cancel(); _ = cmd.Wait() }()
	context.AfterFunc(ctx, func() { _ = out.Close() }) // on a node, the command's children outlive it

	for answers := bufio.NewScanner(out); ; silence.Reset(answerPatience) {
		if c.acknowledged.Load()%rowsPerCheckpoint == 0 {
			fmt.Fprintln(in, "checkpoint;")
		}
		fmt.Fprintln(in, commitRow)
		answers.Scan()
		n, err := strconv.ParseInt(answers.Text(), 10, 64)
		if err != nil {
			return fmt.Errorf("the last session ended with %q", answers.Text())
		}
		if before := c.acknowledged.Load(); n <= before {
			err := fmt.Errorf("%s has lost rows: it acknowledged number %d, and later gave out %d", c.p.Pod, before, n)
			c.lost.Store(&err)
			return err
		}
		c.acknowledged.Store(n)
		time.Sleep(c.p.Rest)
	}
}

// entrance is the arguments of tests/lab/cluster that run a command in the pod.
func (p *Postgres) entrance() (args []string, err error) {
	if len(p.Nodes) == 0 {
		return []string{"run", "kubectl", "--namespace", p.s.Namespace, "exec", "--stdin", p.Pod, "--"}, nil
	}
	for _, node := range p.Nodes {
		var task Task
		if task, err = node.FindTask(p.s.Namespace, p.Pod, "main"); err == nil {
			return append([]string{"on", node.Hostname}, task.exec()...), nil
		}
	}
	return nil, err
}

// Acknowledged is the number of the last row whose commit the server has confirmed.
// It fails the test if the server has been seen to lack such a row.
func (c *Committer) Acknowledged() int64 {
	c.p.s.t.Helper()
	if lost := c.lost.Load(); lost != nil {
		c.p.s.t.Fatal(*lost)
	}
	return c.acknowledged.Load()
}

// WaitMore waits until that many more rows are acknowledged, and gives the number of the last.
func (c *Committer) WaitMore(rows int64) (acknowledged int64) {
	c.p.s.t.Helper()
	wanted := c.Acknowledged() + rows
	c.p.s.Eventually(fmt.Sprintf("%s to commit row %d", c.p.Pod, wanted), func() error {
		if acknowledged = c.Acknowledged(); acknowledged < wanted {
			return fmt.Errorf("it is at %d; %w", acknowledged, *c.broke.Load())
		}
		return nil
	})
	return acknowledged
}

// Stop ends the commits, and gives the number of the last that was acknowledged. One more may have been made.
func (c *Committer) Stop() int64 {
	c.p.s.t.Helper()
	c.stop()
	return c.Acknowledged()
}
