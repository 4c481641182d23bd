package mirror_test

import (
	"context"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

const writeDelay = 20 * time.Millisecond

func TestMain(m *testing.M) {
	testenv.SeedProperties(40)
	mirror.SetWriteDelay(writeDelay)
	m.Run()
}

// ways makes a copy on this machine or over a stream. Its stop gives the receiver's error.
var ways = map[string]func(p *treetest.Pair, options mirror.Options) (c treetest.Passer, stop func() error){
	"local": func(p *treetest.Pair, options mirror.Options) (treetest.Passer, func() error) {
		return mirror.NewCopy(p.From, p.To, options), func() error { return nil }
	},
	"stream": func(p *treetest.Pair, options mirror.Options) (treetest.Passer, func() error) {
		return startStream(p, options)
	},
}

func settle() { time.Sleep(2 * writeDelay) }

func blocksOf(t testing.TB, path string) int64 {
	info, err := os.Lstat(path)
	testenv.Must(t, err)
	stat, _ := info.Sys().(*syscall.Stat_t)
	return stat.Blocks * 512
}

// userACL lets user 1234 read, beside the owner.
const userACL = "\x02\x00\x00\x00" + "\x01\x00\x07\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\xd2\x04\x00\x00" +
	"\x04\x00\x05\x00\xff\xff\xff\xff" + "\x10\x00\x05\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"

func startStream(p *treetest.Pair, options mirror.Options) (send *stream.Sender, stop func() error) {
	near, far := net.Pipe()
	received := make(chan error, 1)
	go func() {
		defer far.Close()
		received <- stream.Receive(context.Background(), far, p.To, options)
	}()
	send = stream.NewSender(p.From, near, mirror.Options{})
	return send, sync.OnceValue(func() error {
		_ = send.Finish(context.Background())
		send.Close()
		return <-received
	})
}
