//go:build linux

package guest

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestOutermost(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	err = errors.Join(err, os.MkdirAll(dir+"/work/home", 0o777), os.MkdirAll(dir+"/work-2/me", 0o777),
		os.Symlink(dir+"/work-2", dir+"/link"), os.Symlink("/", dir+"/root"))
	if err != nil {
		t.Fatal(err)
	}
	for home, want := range map[string]string{
		"@/work": "work", "@/work/home/": "work", "@/work-2": "work work-2", "@/link": "link work work-2",
		"@/link/me": "work work-2/me", "@/root": "root work", "@/gone": "work", "/": "work", "": "work", ".": "work",
	} {
		names := outermost(dir+"/work", strings.Replace(home, "@", dir, 1))
		if got := strings.ReplaceAll(strings.Join(names, " "), dir[1:]+"/", ""); got != want {
			t.Errorf("with HOME=%s, got %q, want %q", home, got, want)
		}
	}
}
