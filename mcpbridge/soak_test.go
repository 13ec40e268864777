//go:build soak

package mcpbridge

import (
	"testing"
	"time"

	"github.com/envworker/envworker/internal/mcptest"
)

// The library's own limit for legacy SSE is a minute, and two regular listings pass in that time.
func TestACallMayOutlastAMinute(t *testing.T) {
	t.Parallel()
	mock := new(mcptest.Server)
	h := startAll(t, map[string]Server{"sse": {URL: serve(t, mock.Legacy()) + "/sse"}, "http": {URL: serve(t, mock.Streamable())}})
	sse, http := h.begin("sse_wait", ""), h.begin("http_wait", "")
	time.Sleep(65 * time.Second)
	mock.Release()
	expect(t, <-sse, false, "ran wait")
	expect(t, <-http, false, "ran wait")
	equal(t, mock.Count("initialize"), 2)
}
