package harness

// nfs runs tests/lab/nfs on a guest, as soon as that has booted.
func (n *Node) nfs(args ...string) string {
	n.s.t.Helper()
	n.s.Eventually(n.Name+" to answer", func() error {
		_, err := n.TryRun("true")
		return err
	})
	return n.Run(`exec "$@"`, append([]string{n.s.Path("tests/lab/nfs")}, args...)...)
}

// InstallNFSClient lets a guest and its kubelet mount NFS, until it is killed.
func (n *Node) InstallNFSClient() {
	n.s.t.Helper()
	n.nfs("client")
}

// ServeNFS starts the server of a guest's kernel, and returns its address. An export is NAME:OPTIONS, with options of
// exports(5). Clients mount it as /NAME, and the guest keeps it in NFSFolder/NAME.
func (n *Node) ServeNFS(exports ...string) string {
	n.s.t.Helper()
	return n.nfs(append([]string{"serve"}, exports...)...)
}

// NFSFolder holds the exports of ServeNFS.
const NFSFolder = "/var/exports"

// HangNFS drops all packets to the guest's server, until resume is called or the test ends.
func (n *Node) HangNFS() (resume func()) {
	n.s.t.Helper()
	resume = func() { n.nfs("resume") }
	n.s.Cleanup(resume)
	n.nfs("hang")
	return resume
}
