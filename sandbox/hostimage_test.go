package sandbox

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestHostImageTakesOnlyPublicSettingsWithoutCredentials(t *testing.T) {
	root := t.TempDir()
	for name, file := range map[string]struct {
		mode    fs.FileMode
		content string
	}{
		"etc/shadow":                {0o644, "not listed"},
		"etc/ssl/private/host.key":  {0o644, "not listed"},
		"etc/ssl/certs/ca.pem":      {0o644, "public"},
		"etc/ssl/certs/roots.pem":   {0o640, "root's"},
		"etc/fonts/closed/fonts.db": {0o644, "in root's directory"},
		"etc/pip.conf":              {0o644, "[global]\r\nindex-url = https://me:p@ss@mirror.test/simple\r\n"},
		"etc/npmrc":                 {0o644, "registry=https://mirror.test/\n//mirror.test/:_authToken=abc\n_auth=abc\n//mirror.test/:_password=abc"},
	} {
		path := filepath.Join(root, name)
		if os.MkdirAll(filepath.Dir(path), 0o755) != nil || os.WriteFile(path, []byte(file.content), file.mode) != nil {
			t.Fatal("cannot write", path)
		}
	}
	if err := os.Chmod(filepath.Join(root, "etc/fonts/closed"), 0o750); err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, e := range publicEtc(root) {
		if e.mode.IsRegular() {
			got = append(got, e.path+": "+string(e.data))
		}
	}
	want := []string{"etc/ssl/certs/ca.pem: public", "etc/pip.conf: [global]\r\nindex-url = https://mirror.test/simple\r\n", "etc/npmrc: registry=https://mirror.test/\n"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
