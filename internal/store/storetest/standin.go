//go:build !deploy

package storetest

import (
	"crypto/md5"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// NewServer returns a stand-in that keeps one bucket in memory. It has no uploads in parts, and checks no signature.
func NewServer(testing.TB) http.Handler { return &standIn{objects: map[string][]byte{}} }

type standIn struct {
	mu      sync.Mutex
	objects map[string][]byte
}

func (s *standIn) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		fail(w, http.StatusBadRequest, "IncompleteBody")
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	key, inBucket := strings.CutPrefix(r.URL.Path, "/"+Bucket+"/")
	old, exists := s.objects[key]
	switch query, match := r.URL.Query(), r.Header.Get("If-Match"); {
	case !inBucket:
		fail(w, http.StatusNotFound, "NoSuchBucket")
	case query.Has("location"):
		fmt.Fprint(w, "<LocationConstraint/>")
	case query.Has("uploads"):
		fmt.Fprint(w, "<ListMultipartUploadsResult/>")
	case key == "":
		fmt.Fprint(w, "<ListBucketResult>")
		for _, key := range slices.Sorted(maps.Keys(s.objects)) {
			if strings.HasPrefix(key, query.Get("prefix")) {
				fmt.Fprintf(w, "<Contents><Key>%s</Key></Contents>", key)
			}
		}
		fmt.Fprint(w, "</ListBucketResult>")
	case r.Method == http.MethodDelete:
		delete(s.objects, key)
		w.WriteHeader(http.StatusNoContent)
	case !exists && (r.Method != http.MethodPut || match != ""):
		fail(w, http.StatusNotFound, "NoSuchKey")
	case r.Method != http.MethodPut:
		w.Header().Set("ETag", etag(old))
		w.Header().Set("Last-Modified", time.Now().UTC().Format(http.TimeFormat))
		_, _ = w.Write(old)
	case exists && r.Header.Get("If-None-Match") == "*", match != "" && match != etag(old):
		fail(w, http.StatusPreconditionFailed, "PreconditionFailed")
	default:
		s.objects[key] = body
		w.Header().Set("ETag", etag(body))
	}
}

func etag(data []byte) string { return fmt.Sprintf(`"%x"`, md5.Sum(data)) }
