package managed

import (
	"testing"

	bucket "github.com/envworker/envworker/internal/store"
)

// Or two workers could both run a call that comes just after the service has moved a work item.
func TestALostLeaseIsNoticedBeforeTheStoreLetsAnotherWorkerTakeOver(t *testing.T) {
	if maxBeatInterval >= bucket.Silence {
		t.Errorf("heartbeats can be %v apart, and a takeover comes after %v", maxBeatInterval, bucket.Silence)
	}
}
