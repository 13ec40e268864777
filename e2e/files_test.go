package e2e

import (
	"bytes"
	"encoding/base64"
	"image"
	"image/png"
	"strings"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
)

// filesSession calls the file tools, and ends the test on a result of the wrong kind.
type filesSession struct {
	*rig.Session
	t *testing.T
}

func (s filesSession) ok(name string, input rig.Input) string {
	s.t.Helper()
	result := s.Tool(name, input)
	if result.IsError {
		s.t.Fatalf("%s %.200v: %s", name, input, result.Text())
	}
	return result.Text()
}

func (s filesSession) gives(name string, input rig.Input, want string) {
	s.t.Helper()
	if got := s.ok(name, input); got != want {
		s.t.Errorf("%s %.200v:\ngot  %.1000q\nwant %.1000q", name, input, got, want)
	}
}

func (s filesSession) fails(name string, input rig.Input, parts ...string) {
	s.t.Helper()
	result := s.Tool(name, input)
	if !result.IsError {
		s.t.Errorf("%s %.200v is no error: %.1000s", name, input, result.Text())
	}
	rig.Contains(s.t, result.Text(), parts...)
}

var filesCases = map[string]func(t *testing.T, s filesSession){
	"write and read": func(t *testing.T, s filesSession) {
		s.Must("cd /tmp") // relative paths do not follow the shell
		s.ok("write", rig.Input{"file_path": "a/b/é f.txt", "content": "one\ntwo\n"})
		s.Must("cd /workspace; echo three >> a/b/é*")
		s.gives("read", rig.Input{"file_path": "a/b/é f.txt"}, "one\ntwo\nthree\n")
		s.gives("read", rig.Input{"file_path": "a/b/é f.txt", "view_range": []int{2, -1}}, "two\nthree\n")
		s.fails("read", rig.Input{"file_path": "a/b/é f.txt", "view_range": []int{9, 10}}, "3 lines")
		s.Expect(`stat -c %a a a/b/*; find a ! -uid $(id -u) -o ! -gid $(id -g)`, "755\n644")

		s.ok("write", rig.Input{"file_path": "/tmp/big", "content": strings.Repeat("y", 3_000_000)})
		s.ok("write", rig.Input{"file_path": "~/nil", "content": ""})
		s.Expect(`stat -c %s /tmp/big "$HOME/nil"`, "3000000\n0")
		s.gives("read", rig.Input{"file_path": "~/nil"}, "(no output)")
		rig.Contains(t, s.ok("read", rig.Input{"file_path": "/tmp/big"}), "Too long to show", "/tmp/big")
	},
	"kinds of file": func(t *testing.T, s filesSession) {
		var wide bytes.Buffer
		rig.Check(t, png.Encode(&wide, image.NewGray(image.Rect(0, 0, 4000, 10))))
		s.Must("echo " + base64.StdEncoding.EncodeToString(wide.Bytes()) + ` | base64 -d > wide.txt; echo '<html>404' > fake.png
			echo %PDF-1.4 > doc; printf 'caf\351 open' > latin; mkdir d; mkfifo p`)
		scaled := s.Tool("read", rig.Input{"file_path": "wide.txt"})
		rig.Contains(t, scaled.Text(), "shown at 2000x5")
		if config, err := png.DecodeConfig(bytes.NewReader(scaled.Content[1].Source.Data)); err != nil || config.Width != 2000 {
			t.Errorf("got an image of %+v, %v", config, err)
		}
		if pdf := s.Tool("read", rig.Input{"file_path": "doc"}).Content[0]; pdf.Type != "document" || string(pdf.Source.Data) != "%PDF-1.4\n" {
			t.Errorf("got %+v", pdf)
		}
		s.gives("read", rig.Input{"file_path": "fake.png"}, "<html>404\n")
		rig.Contains(t, s.ok("read", rig.Input{"file_path": "latin"}), "caf\ufffd open")
		rig.Contains(t, s.ok("read", rig.Input{"file_path": "/bin/bash"}), "binary file")
		rig.Contains(t, s.ok("read", rig.Input{"file_path": "/proc/meminfo"}), "MemTotal")
		for path, cause := range map[string]string{"absent": "no such file", "d": "is a directory", "p": "named pipe", "/dev/zero": "device"} {
			s.fails("read", rig.Input{"file_path": path}, path, cause)
		}
		s.fails("read", rig.Input{"file_path": 7}, "file_path needs a string")
	},
	"edit": func(_ *testing.T, s filesSession) {
		s.Must(`printf '\357\273\277a.b\r\na.b\r\n\351' > r; chmod 750 r; ln -s r soft; ln r hard; seq 400000 > big`)
		s.fails("edit", rig.Input{"file_path": "soft", "old_string": "a.b", "new_string": "Z"}, "2 times")
		s.ok("edit", rig.Input{"file_path": "soft", "old_string": "b\na", "new_string": "$1\n"})
		s.Expect(`test -L soft && stat -c %a r && od -An -tx1 hard`, "750\n ef bb bf 61 2e 24 31 0d 0a 2e 62 0d 0a e9")
		s.ok("edit", rig.Input{"file_path": "big", "old_string": "\n399999\n", "new_string": "\nchanged\n"})
		s.Expect("tail -n 2 big", "changed\n400000")
	},
	"glob and grep": func(t *testing.T, s filesSession) {
		s.Must(`mkdir -p .git .ci out 'app/[id]' logs; mkfifo p; ln -s . loop; echo out/ > .gitignore; touch logs/{1..900}.log
			echo 'use --force' | tee .git/x .ci/x.yml out/y 'app/[id]/my page.ts'; touch -d 2001-01-01 .ci/x.yml; seq 90000 > n`)
		s.gives("glob", rig.Input{"pattern": "**/*.{yml,ts}"}, "/workspace/app/[id]/my page.ts\n/workspace/.ci/x.yml")
		s.gives("glob", rig.Input{"pattern": "my p*", "path": "app/[id]"}, "/workspace/app/[id]/my page.ts")
		rig.Contains(t, s.ok("glob", rig.Input{"pattern": "logs/*"}), "700 more (of 900)")
		s.gives("grep", rig.Input{"pattern": "(?i)--FORCE"}, "/workspace/.ci/x.yml:1:use --force\n/workspace/app/[id]/my page.ts:1:use --force")
		s.fails("grep", rig.Input{"pattern": "("}, "missing closing )")

		_, saved, _ := strings.Cut(s.ok("grep", rig.Input{"pattern": `^\d+$`}), "saved to: ")
		saved, _, _ = strings.Cut(saved, " ")
		s.gives("read", rig.Input{"file_path": saved, "view_range": []int{45000, 45000}}, "/workspace/n:45000:45000\n")
	},
	"what bash cannot reach": func(_ *testing.T, s filesSession) {
		for _, path := range []string{"/usr/new", "/etc/passwd", "/proc/sys/kernel/hostname", "/proc/1/mem"} {
			if s.Bash(": >> " + path).IsError {
				s.fails("write", rig.Input{"file_path": path, "content": "x"}, path)
			}
			if s.Bash("head -c 1 " + path).IsError {
				s.fails("read", rig.Input{"file_path": path}, path)
			}
		}
		s.Expect("echo alive", "alive")
	},
	"directories that have gone": func(_ *testing.T, s filesSession) {
		s.Must(`mkdir gone; cd gone; rm -rf /tmp/* /workspace/* /mnt/session/*; seq 90000 > /tmp/n`)
		s.ok("write", rig.Input{"file_path": "f", "content": "word"})
		s.gives("grep", rig.Input{"pattern": "word"}, "/workspace/f:1:word")
		rig.Contains(s.t, s.ok("grep", rig.Input{"pattern": ".", "path": "/tmp/n"}), "All of it is saved to: ")
	},
	"a full disk": func(t *testing.T, s filesSession) {
		s.Must(`echo old words | tee f ~/f; seq 90000 > n; mkdir fill; for size in 64M 4M 256K 16K 4K; do
			while fallocate -l $size fill/$((++i)) && ((i < 999)); do :; done; done 2>/dev/null`)
		big := strings.Repeat("x", 5_000_000)
		for _, path := range []string{"f", "~/f", "new"} {
			s.fails("write", rig.Input{"file_path": path, "content": big}, "the disk is full")
		}
		s.fails("edit", rig.Input{"file_path": "f", "old_string": "old", "new_string": big}, "the disk is full")
		s.ok("edit", rig.Input{"file_path": "f", "old_string": "old", "new_string": "new"})
		s.gives("read", rig.Input{"file_path": "f"}, "new words\n")
		s.gives("read", rig.Input{"file_path": "~/f"}, "old words\n")
		s.gives("glob", rig.Input{"pattern": "n*"}, "/workspace/n")
		rig.Contains(t, s.ok("grep", rig.Input{"pattern": ".", "path": "n"}), "no space left", "/workspace/n:90000:90000")
		s.Must("rm -r fill")
		s.ok("write", rig.Input{"file_path": "new", "content": big})
	},
	"a file too large for the memory": func(_ *testing.T, s filesSession) {
		s.Must(`kept=yes; printf 'word\r\n' | tee fits > over; truncate -s 40M fits; truncate -s 64M over`)
		s.ok("edit", rig.Input{"file_path": "fits", "old_string": "word", "new_string": "sword"})
		s.fails("edit", rig.Input{"file_path": "over", "old_string": "word", "new_string": "sword"}, "use sed")
		s.Expect("echo $kept; head -c 5 fits", "yes\nsword")
	},
}

func TestFiles(t *testing.T) {
	t.Parallel()
	for image, stack := range map[string]func() *rig.Stack{"host": rig.Shared, "non-root": rig.SharedNonRoot} {
		for name, run := range filesCases {
			t.Run(image+"/"+name, func(t *testing.T) {
				t.Parallel()
				run(t, filesSession{stack().Session(t), t})
			})
		}
	}
}
