package managed

import (
	"io"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"time"
)

func TestStreamPassesWholeEventsUnderAnyChunking(t *testing.T) {
	long := strings.Repeat("é", 100_000)
	wire := ": connected\n\nevent: ping\ndata: {}\n\ndata: {\"unnamed\":1}\n\n" +
		"event: a\r\n: comment\r\nid: 7\r\ndata: {\"n\":\r\ndata:1}\r\n\r\n" +
		"event:b\ndata:\"" + long + "\"\n\n"
	want := "event: a\ndata:  {\"n\":1}\n\nevent: b\ndata: \"" + long + "\"\n\n"
	random := rand.New(rand.NewPCG(3, 4))
	for _, end := range []string{"", "event: cut\ndata: {}\n", "event: error\ndata: {}\n\nevent: late\ndata: {}\n\n"} {
		for range 20 {
			var chunks []io.Reader
			for rest := wire + end; rest != ""; {
				n := min(len(rest), 1+random.IntN(1<<random.IntN(16)))
				chunks, rest = append(chunks, strings.NewReader(rest[:n])), rest[n:]
			}
			f := newFeed(&item{Driver: &Driver{config: Config{RecheckAfter: time.Hour}}, log: slog.New(slog.DiscardHandler)})
			f.session.Status = "idle"
			close(f.attached)
			response, err := f.openStream(&http.Request{}, func(*http.Request) (*http.Response, error) {
				return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(io.MultiReader(chunks...))}, nil
			})
			if err != nil {
				t.Fatal(err)
			}
			got, err := io.ReadAll(response.Body)
			if response.Body.Close(); err != nil || string(got) != want {
				t.Fatalf("ending in %q: got %.80q (%d bytes), %v", end, got, len(got), err)
			}
		}
	}
}
