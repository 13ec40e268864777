package archive

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"
)

func TestSurveySeesEveryChange(t *testing.T) {
	dir := t.TempDir()
	note := filepath.Join(dir, "sub", "note")
	err := errors.Join(
		os.Mkdir(filepath.Join(dir, "sub"), 0o755), os.WriteFile(note, []byte("0"), 0o644),
		os.WriteFile(filepath.Join(dir, "large"), make([]byte, MaxSurveyBytes+1), 0o644),
		os.Symlink("sub", filepath.Join(dir, "link")), syscall.Mkfifo(filepath.Join(dir, "pipe"), 0o644),
	)
	if err != nil {
		t.Fatal(err)
	}
	var surveyor Surveyor
	// Each change keeps the size and the modification time. Some follow a survey at once, and some a kept digest.
	for i := range 20 {
		content := []byte{byte(i)}
		if err := errors.Join(os.WriteFile(note, content, 0o644), os.Chtimes(note, time.Time{}, time.Unix(1, 0))); err != nil {
			t.Fatal(err)
		}
		if i%10 == 5 {
			time.Sleep(2 * settleTime)
		}
		want := map[string]string{"sub/note": Digest(content), "large": NoDigest, "link": NoDigest, "pipe": NoDigest}
		if got, err := surveyor.Survey(t.Context(), dir); err != nil || !maps.Equal(got, want) {
			t.Fatalf("change %d: got %q, %v; want %q", i, got, err, want)
		}
	}
	if got, err := surveyor.Survey(t.Context(), filepath.Join(dir, "missing")); err != nil || len(got) > 0 {
		t.Errorf("a missing directory gave %q, %v", got, err)
	}
	if got, err := surveyor.Survey(t.Context(), note); err == nil {
		t.Errorf("a file gave %q", got)
	}
}
