package fs

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"

	"pgregory.net/rapid"
)

// inChild runs the test again in a process with other attributes, and reports whether this is that process.
func inChild(t *testing.T, attr *syscall.SysProcAttr) bool {
	if os.Getenv("FS_TEST_CHILD") != "" {
		return true
	}
	cmd := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
	cmd.Dir, cmd.Env, cmd.SysProcAttr = "/", []string{"FS_TEST_CHILD=1", "PATH=/usr/bin:/bin"}, attr
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return false
}

func TestWriteKeepsWhatTheFileIs(t *testing.T) {
	ts := newTools(t)
	ts.sh(t, "echo a long first version > f; chown 12:34 f; chmod 4710 f; ln f hard; ln -s f soft; ln -s later dangling")
	ts.ok(t, "write", input{"file_path": "soft", "content": "two"})
	ts.ok(t, "edit", input{"file_path": "soft", "old_string": "w", "new_string": "omat"})
	equal(t, ts.sh(t, "stat -c '%a %u:%g %h' f; readlink soft; cat hard"), "4710 12:34 2\nf\ntomato")

	ts.ok(t, "write", input{"file_path": "dangling", "content": "made"})
	equal(t, ts.get(t, "later"), "made")
	ts.ok(t, "write", input{"file_path": "x/y/z", "content": ""})
	equal(t, ts.sh(t, "stat -c %a x/y x/y/z"), ts.sh(t, "mkdir d; touch e; stat -c %a d e"))
}

func TestFullDisk(t *testing.T) {
	if !inChild(t, &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}) {
		return
	}
	ts := newTools(t)
	must(t, syscall.Mount("tmpfs", ts.Dir, "tmpfs", 0, "size=256k"))
	defer syscall.Unmount(ts.Dir, syscall.MNT_DETACH) //nolint:errcheck // the namespace ends with the process
	ts.sh(t, "echo old words > f; ln f hard; printf head > holes; truncate -s 100k holes; seq 20000 > n; head -c 1M /dev/zero > rest || true")
	big := strings.Repeat("x", 90_000)
	for _, name := range []string{"f", "holes", "new"} {
		ts.fails(t, "write", input{"file_path": name, "content": big}, "the disk is full")
	}
	ts.fails(t, "edit", input{"file_path": "f", "old_string": "old", "new_string": big}, "the disk is full")
	equal(t, ts.sh(t, "ls; cat hard; head -c 4 holes"), "f\nhard\nholes\nn\nrest\nold words\nhead")

	ts.ok(t, "edit", input{"file_path": "f", "old_string": "old", "new_string": "fresh"})
	equal(t, ts.ok(t, "read", input{"file_path": "hard"}), "fresh words\n")
	ts.SpillDir = ts.Dir
	contains(t, ts.ok(t, "grep", input{"pattern": ".", "path": "n"}), "could not be saved", "n:20000:20000")
}

func TestWithoutPermission(t *testing.T) {
	if !inChild(t, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}) {
		return
	}
	ts := newTools(t)
	ts.sh(t, "mkdir fixed shut; echo word | tee fixed/f secret frozen; chmod 555 fixed; chmod 0 secret shut; chmod 444 frozen")
	defer ts.sh(t, "chmod 700 *")
	ts.ok(t, "edit", input{"file_path": "fixed/f", "old_string": "word", "new_string": "sword"})
	ts.fails(t, "write", input{"file_path": "fixed/new", "content": ""}, "permission denied")
	ts.fails(t, "write", input{"file_path": "frozen", "content": ""}, "chmod")
	ts.fails(t, "read", input{"file_path": "secret"}, "permission denied")
	equal(t, ts.ok(t, "grep", input{"pattern": "word"}),
		"[2 paths could not be read, such as secret (permission denied)]\nfixed/f:1:sword\nfrozen:1:word")
	contains(t, ts.ok(t, "glob", input{"pattern": "**/f"}), "such as shut", "fixed/f")
}

func TestConcurrentEditsAllHold(t *testing.T) {
	ts := newTools(t)
	ts.sh(t, "seq -f '<%g>' 0 63 > f0; ln f0 f1")
	var all sync.WaitGroup
	for i := range 64 {
		all.Go(func() {
			ts.do("edit", input{"file_path": fmt.Sprint("f", i%2), "old_string": fmt.Sprintf("<%d>", i), "new_string": fmt.Sprint(i)})
		})
	}
	all.Wait()
	equal(t, ts.get(t, "f0"), ts.sh(t, "seq 0 63")+"\n")
}

func TestEditLineEndings(t *testing.T) {
	ts := newTools(t)
	for _, c := range []struct{ file, old, new, want string }{
		{"a\r\nb\r\n", "a\nb", "1\n2\n3", "1\r\n2\r\n3\r\n"},
		{"a\r\nb\r\n", "\nb", "", "a\r\n"},
		{"a\r\nb", "b", "1\n2", "a\r\n1\r\n2"},
		{"a\r\nb\nc\r\n", "b", "1\n2", "a\r\n1\n2\nc\r\n"},
		{"a\r\nb\r\n", "\r\n", "\n", "a\nb\n"},
		{"a\nb\n", "a", "1\r\n", "1\r\n\nb\n"},
	} {
		ts.put(t, "f", c.file)
		ts.ok(t, "edit", input{"file_path": "f", "old_string": c.old, "new_string": c.new, "replace_all": true})
		equal(t, ts.get(t, "f"), c.want)
	}
}

func TestEditLimits(t *testing.T) {
	ts := newTools(t)
	edit := input{"file_path": "f", "old_string": "a", "new_string": strings.Repeat("b", 1000), "replace_all": true}
	ts.put(t, "f", strings.Repeat("a", 100_000))
	ts.fails(t, "edit", edit, "would add 99900000 bytes")
	ts.sh(t, "printf a > f; truncate -s 65M f")
	ts.fails(t, "edit", edit, "up to 64 MiB")
	ts.sh(t, "truncate -s 64M f")
	ts.ok(t, "edit", edit)
	ts.Memory = 60 << 20
	ts.fails(t, "edit", edit, "up to 10 MiB")
}

func TestEditChangesOnlyTheMatch(t *testing.T) {
	ts := newTools(t)
	rapid.Check(t, func(t *rapid.T) {
		file := texts(0, 60, "a", "$1", "\n", "é", "\xff", "\x00").Draw(t, "file")
		old, replacement := texts(1, 3, "a", "$1", "\n", "é").Draw(t, "old"), texts(0, 3, "a", "$1", "\n", "b").Draw(t, "new")
		all, saved := rapid.Bool().Draw(t, "all"), strings.NewReplacer()
		if strings.Contains(file, "\n") && rapid.Bool().Draw(t, "crlf") {
			saved = strings.NewReplacer("\n", "\r\n")
		}
		ts.put(t, "f", saved.Replace(file))
		result := ts.do("edit", input{"file_path": "f", "old_string": old, "new_string": replacement, "replace_all": all})
		valid := strings.Contains(file, old) && (all || strings.Index(file, old) == strings.LastIndex(file, old))
		if result.IsError == valid {
			t.Fatalf("got %q", result.Text())
		}
		if valid {
			file = strings.ReplaceAll(file, old, replacement)
		}
		equal(t, ts.get(t, "f"), saved.Replace(file))
	})
}

func TestAMissedEditNamesWhatCannotBeSeen(t *testing.T) {
	ts := newTools(t)
	ts.put(t, "f", "caf\xe9\na\nb\n")
	ts.fails(t, "edit", input{"file_path": "f", "old_string": "caf\ufffd", "new_string": ""}, "not UTF-8")
	ts.fails(t, "edit", input{"file_path": "f", "old_string": "a\r\nb", "new_string": ""}, "line endings")
}
