package guestwire

import (
	"bytes"
	"maps"
	"strings"
	"testing"

	"github.com/envworker/envworker/internal/archive"
)

func TestSurveyKeepsAnyName(t *testing.T) {
	want := map[string]string{"a b/c\nd": "00ff", "caf\xe9": archive.NoDigest, " ": "12"}
	var wire bytes.Buffer
	if err := WriteSurvey(&wire, want); err != nil {
		t.Fatal(err)
	}
	if got, err := readSurvey(&wire); err != nil || !maps.Equal(got, want) {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

func TestSurveyRefusesGarbage(t *testing.T) {
	for _, wire := range []string{
		"00 cut short", " nodigest\x00", "nopath\x00",
		strings.Repeat("0 a\x00", archive.MaxSurveyFiles+1), "0 " + strings.Repeat("a", maxSurveyBytes) + "\x00",
	} {
		if got, err := readSurvey(strings.NewReader(wire)); err == nil {
			t.Errorf("%.20q gave %d files", wire, len(got))
		}
	}
}
