package link

import (
	"testing"
	"time"
)

// BePatient lets a test that is not parallel ping often, on however busy a host.
func BePatient(t *testing.T) {
	usual := minSilence
	minSilence = time.Minute
	t.Cleanup(func() { minSilence = usual })
}
