package tartree

import (
	"archive/tar"
	"bytes"
	"maps"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// shell runs a script in dir. Its programs may warn, as tar does of an absolute name.
func shell(t *testing.T, dir string, input []byte, script string) []byte {
	t.Helper()
	cache, _ := os.UserCacheDir()
	t.Setenv("PATH", os.Getenv("PATH")+":"+cache+"/localpath-csi/bin") // which has busybox
	for _, program := range []string{"bsdtar", "busybox", "zstd", "xz", "bzip2"} {
		testenv.NeedProgram(t, program)
	}
	var complaints bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "bash", "-eo", "pipefail", "-c", script)
	cmd.Dir, cmd.Stdin, cmd.Stderr = dir, bytes.NewReader(input), &complaints
	cmd.Env = append(cmd.Environ(), "LC_ALL=C.UTF-8")
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, &complaints)
	}
	return output
}

// differencesFromTar unpacks what pack prints in source, both as we do and with the command unpack.
func differencesFromTar(t *testing.T, source, pack, unpack string) string {
	t.Helper()
	packed, theirs, ours := shell(t, source, nil, pack), testenv.TempDir(t), testenv.TempDir(t)
	began := time.Now().Add(-time.Minute)
	shell(t, theirs, packed, unpack)
	if _, err := unpackTar(t, packed, ours); err != nil {
		return err.Error()
	}
	want, got := listTree(t, theirs, formatDetail{}), listTree(t, ours, formatDetail{})
	for name := range want {
		// A tar leaves the present time on some of what it makes.
		if made, err := os.Lstat(theirs + "/" + name); err == nil && !made.Mode().IsRegular() &&
			made.ModTime().After(began) && got[name] != "" {
			want[name], got[name] = withoutTime(want[name]), withoutTime(got[name])
		}
	}
	return diffListings(want, got)
}

func withoutTime(line string) string {
	fields := strings.SplitN(line, " ", 4)
	return fields[0] + " " + fields[1] + " " + fields[3]
}

func TestAnArchiveIsUnpackedAsByTheTarThatMadeIt(t *testing.T) {
	source := sampleTree(t)
	// BusyBox gives a symlink no owner.
	shell(t, source, nil, "truncate -s 64K sp*rse; chown -h 0:0 . absolute; find . -exec touch -hd 2020-02-02 {} +")
	const gnu, bsd, busybox = "tar --numeric-owner -xp", "bsdtar --numeric-owner -xpf -", "busybox tar -x"
	for pack, unpack := range map[string]string{
		`tar -cf - "$PWD"`:                            gnu,
		`tar -cPf - "$PWD"`:                           gnu, // whose hard links are absolute too
		`tar -cSf - --zstd "$PWD"`:                    gnu + " --zstd",
		`tar -czf - -- *`:                             gnu + "z",
		`tar -cJf - shared/acl`:                       gnu + "J",
		`tar -cjf - --format=v7 plain shared`:         gnu + "j",
		`tar -cf - plain shared plain shared`:         gnu,
		`tar -cf - -b 2048 --format=ustar plain void`: gnu,
		`a=$(mktemp); tar -cf $a plain shared; tar -rf $a --transform s/empty/plain/ empty; cat $a; rm $a`: gnu,

		`bsdtar -cPf - "$PWD"`:  bsd,
		`bsdtar -czf - .`:       bsd,
		`bsdtar -cjf - .`:       bsd,
		`bsdtar -cJf - .`:       bsd,
		`bsdtar --zstd -cf - .`: "{ zstd -d || true; } | " + bsd, // neither takes the padding

		`busybox tar -cf - "$PWD"`: busybox,
		`busybox tar -czf - .`:     busybox + "z",
	} {
		t.Run(pack, func(t *testing.T) {
			if differences := differencesFromTar(t, source, pack, unpack); differences != "" {
				t.Error(differences)
			}
		})
	}
}

func TestGitsArchiveIsUnpackedAsByTar(t *testing.T) {
	testenv.NeedRoot(t)
	testenv.NeedProgram(t, "git")
	source := testenv.TempDir(t)
	testenv.Write(t, source+"/src/"+strings.Repeat("long", 40), "text")
	const pack = "export GIT_DIR=.git GIT_CONFIG_GLOBAL=/dev/null; git init -q; git add .; " +
		"git -c user.name=a -c user.email=a@example.com commit -qm a; git archive --format=tgz --prefix=v1/ HEAD"
	if differences := differencesFromTar(t, source, pack, "tar -xpz"); differences != "" {
		t.Error(differences)
	}
}

func TestRandomTreesSurviveOtherTars(t *testing.T) {
	testenv.NeedRoot(t)
	rapid.Check(t, func(r *rapid.T) {
		source, to := drawTree(t, r, 0), testenv.TempDir(t)
		pack := rapid.SampledFrom([]string{
			"tar -P", "tar -S", "tar -S --format=posix", "bsdtar", "bsdtar -P", "busybox tar",
		}).Draw(r, "tar")
		if pack == "busybox tar" { // which cuts off a large number
			shell(t, source, nil, "chown -hR 1000:2000 .")
		}
		compress := rapid.SampledFrom([]string{"cat", "gzip", "zstd", "xz -0", "bzip2"}).Draw(r, "compressor")
		if _, err := unpackTar(t, shell(t, source, nil, pack+` -cf - "$PWD" | `+compress), to); err != nil {
			r.Fatal(err)
		}
		if differences := diffListings(listTree(t, source, formatDetail{}),
			listTree(t, to+source, formatDetail{})); differences != "" {
			r.Fatal(differences)
		}
	})
}

const appleDouble = "\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        "

// Linux's bsdtar writes what macOS's does, given each "._NAME" right before NAME, with its owner, mode and time.
func TestWhatMacOSAddsIsLeftOut(t *testing.T) {
	testenv.NeedRoot(t)
	source, to, long := testenv.TempDir(t), testenv.TempDir(t), strings.Repeat("é", 90)
	for name, content := range map[string]string{
		"._.": appleDouble, "._d": appleDouble, "d/._f": appleDouble, "d/f": "data", "d/._" + long: appleDouble,
		"d/" + long: "", "._alone": appleDouble, "._g": "mine", "g": "", "._h": appleDouble, "h": "",
	} {
		testenv.Write(t, source+"/"+name, content)
	}
	shell(t, source, nil, "chown -R 501:20 .; chmod -R 755 .; find . -exec touch -d 2020-02-02 {} +; touch h")
	leftOut, err := unpackTar(t, runTar(t, nil, "bsdtar", "-cznf", "-", "-C", source, "._.", ".", "./._d", "./d",
		"./d/._f", "./d/f", "d/._"+long, "d/"+long, "._alone", "._g", "g", "._h", "h"), to)
	testenv.Must(t, err)
	testenv.Must(t, testenv.Holds(to, "._alone", "._g", "._h", "d", "g", "h"))
	testenv.Must(t, testenv.Holds(to+"/d", "f", long))
	if !maps.Equal(leftOut, LeftOut{kindAppleDouble: 4}) {
		t.Errorf("left out %v", leftOut)
	}
	want, got := listTree(t, source, formatDetail{}), listTree(t, to, formatDetail{})
	for name := range got {
		if got[name] != want[name] {
			t.Errorf("%s is %s, want %s", name, got[name], want[name])
		}
	}

	// The same files are a user's own when they come from a volume or from another tar.
	for _, packed := range [][]byte{
		packTar(t, source), shell(t, source, nil, "tar -cf - d/._f d/f"),
		shell(t, source, nil, "busybox tar -cf - d/._f d/f"),
	} {
		to = testenv.TempDir(t)
		_, err = unpackTar(t, packed, to)
		testenv.Must(t, err)
		testenv.WantFile(t, to+"/d/._f", appleDouble)
	}
}

func TestApplesAttributesAreLeftOut(t *testing.T) {
	testenv.NeedRoot(t)
	to := testenv.TempDir(t)
	leftOut, err := unpackTar(t, craftTar(t, tar.Header{Name: "/Users/me/._f", Linkname: appleDouble},
		tar.Header{Name: "/Users/me/f", Linkname: "data", PAXRecords: map[string]string{
			"LIBARCHIVE.xattr.com.apple.provenance": "AQIA", "SCHILY.xattr.com.apple.provenance": "\x01\x02\x00",
			"SCHILY.fflags": "hidden", "LIBARCHIVE.creationtime": "1600000000", "SCHILY.ino": "7",
		}}), to)
	testenv.Must(t, err)
	testenv.Must(t, testenv.Holds(to+"/Users/me", "f"))
	testenv.WantFile(t, to+"/Users/me/f", "data")
	if !maps.Equal(leftOut, LeftOut{kindAppleDouble: 1, kindForeignXattrs: 1}) {
		t.Errorf("left out %v", leftOut)
	}
}
