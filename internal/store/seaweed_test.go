//go:build deploy

package store

import (
	"context"
	"crypto/rand"
	"io"
	"net/http"
	"testing"

	"github.com/envworker/envworker/internal/store/storetest"
)

// TestOnSeaweedFS adds the scenarios that need a real server.
func TestOnSeaweedFS(t *testing.T) {
	scenarios["archives in parts"] = func(t *testing.T, a, b peer) {
		data := make([]byte, 4*partBytes)
		rand.Read(data)
		first := a.take("")
		must(t, a.save(first, string(data)))
		wantError(t, a.Save(t.Context(), session, first.Copy, nil, false, func(ctx context.Context, w io.Writer) error {
			_ = packing(string(data))(ctx, w)
			return io.ErrUnexpectedEOF
		}), "unexpected EOF")
		a.Break(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if r.URL.Query().Get("partNumber") == "2" {
				storetest.Refuse("")(w, r, server)
			} else {
				server.ServeHTTP(w, r)
			}
		})
		wantError(t, a.save(first, string(data)), "AccessDenied")
		a.wantObjects(`1-\w+.tar.zst owner.json`)
		b.wantMove(b.take(""), string(data), true)
	}
	scenarios["a wrong key"] = func(t *testing.T, a, _ peer) {
		config := configFor(t, a.Door)
		config.Keys = func() (string, string, error) { return storetest.AccessKey, "wrong", nil }
		_, err := New(t.Context(), config)
		wantError(t, err, "signature")
	}
	runScenarios(t)
}
