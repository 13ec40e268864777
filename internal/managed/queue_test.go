package managed

import (
	"net/http"
	"testing"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
)

func TestPollsStaySlowerAfterARateLimit(t *testing.T) {
	var p pace
	now := time.Now()
	expect := func(after, want time.Duration) {
		t.Helper()
		if got := p.spacing(now.Add(after)); got != want {
			t.Errorf("after %v: polls every %v, want %v", after, got, want)
		}
	}
	expect(0, minPollSpacing)
	p.slowDown(now)
	p.slowDown(now)
	expect(slowdownLasts-time.Second, 4*pollBlock)
	expect(slowdownLasts, 2*pollBlock)
	expect(1000*time.Hour, minPollSpacing)
	for range 100 {
		p.slowDown(now)
	}
	expect(0, maxPollSpacing)
}

func TestRetryAfter(t *testing.T) {
	for header, want := range map[string]time.Duration{
		"": 0, "soon": 0, "-3": 0, "NaN": 0, "2": 2 * time.Second, "0.25": 250 * time.Millisecond, "1e30": maxRetryAfter,
		"Mon, 02 Jan 2006 15:04:05 GMT": 0, "Fri, 01 Jan 2100 00:00:00 GMT": maxRetryAfter,
	} {
		if got := retryAfter(&anthropic.Error{Response: &http.Response{Header: http.Header{"Retry-After": {header}}}}); got != want {
			t.Errorf("%q: got %v, want %v", header, got, want)
		}
	}
}
