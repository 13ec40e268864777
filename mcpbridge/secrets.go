package mcpbridge

import (
	"errors"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/envworker/envworker/internal/mask"
)

// keptSecrets is how many of a server's secrets are remembered. Each new token pushes out the oldest.
const keptSecrets = 64

// secrets holds every server's credentials, past and present, for masking.
type secrets struct {
	mu       sync.Mutex
	byServer map[string][]string
	masker   *mask.Masker // nil when it is out of date
}

func (s *secrets) add(server string, values ...string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byServer == nil {
		s.byServer = map[string][]string{}
	}
	older := slices.DeleteFunc(s.byServer[server], func(value string) bool { return slices.Contains(values, value) })
	s.byServer[server], s.masker = slices.Concat(older[max(0, len(older)-keptSecrets):], values), nil
}

func (s *secrets) mask(text string) string {
	s.mu.Lock()
	if s.masker == nil {
		values := slices.Concat(slices.Collect(maps.Values(s.byServer))...)
		for _, value := range values { // a server's log is read line by line, and a private key has many
			if lines := strings.Fields(value); strings.Contains(value, "\n") {
				values = append(values, slices.DeleteFunc(lines, func(line string) bool { return len(line) < 16 })...)
			}
		}
		s.masker = mask.New(values)
	}
	masker := s.masker
	s.mu.Unlock()
	return masker.String(text)
}

// explain puts an error in words for the log or the model, without the URL, which may hold a key.
func (b *Bridge) explain(err error) string {
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err
	}
	return strings.TrimRight(clip(b.secrets.mask(err.Error()), 6000), ".\n")
}

func clip(text string, limit int) string {
	if len(text) > limit {
		return strings.ToValidUTF8(text[:limit], "") + "…"
	}
	return text
}
