package toolset

import (
	"encoding/json"
	"fmt"
)

const storedVersion = 1

// stored keeps each list as it was given, so that it is checked again when the session is next set up.
type stored struct {
	Version int                     `json:"version"`
	Tools   json.RawMessage         `json:"tools,omitempty"`
	Threads map[string]storedThread `json:"threads,omitempty"`
}

type storedThread struct {
	Parent string          `json:"parent,omitempty"`
	Tools  json.RawMessage `json:"tools,omitempty"`
}

// MarshalJSON returns the form that UnmarshalJSON reads.
func (s *Session) MarshalJSON() ([]byte, error) {
	threads := map[string]storedThread{}
	for id, m := range s.threads {
		threads[id] = storedThread{Parent: m.parent, Tools: m.source}
	}
	return json.Marshal(stored{Version: storedVersion, Tools: s.coordinator.source, Threads: threads})
}

// UnmarshalJSON restores a session. A list that today's rules refuse is no error here. It stops the agents that it
// binds, until Update replaces it.
func (s *Session) UnmarshalJSON(data []byte) error {
	var from stored
	if err := json.Unmarshal(data, &from); err != nil {
		return err
	}
	if from.Version != storedVersion {
		return fmt.Errorf("the tool lists are stored in version %d, and this envworker reads version %d", from.Version, storedVersion)
	}
	*s = Session{threads: map[string]member{}}
	if fresh, err := New(from.Tools); err != nil {
		s.coordinator = member{source: from.Tools, err: fmt.Errorf("this session's tool list is not valid; update the session's tools: %w", err)}
	} else {
		s.coordinator = fresh.coordinator
	}
	for id, thread := range from.Threads {
		m, err := parseMember(thread.Parent, thread.Tools)
		if err != nil {
			m = member{parent: thread.Parent, source: thread.Tools, err: fmt.Errorf("the tool list of thread %s is not valid; add a new thread: %w", id, err)}
		}
		s.threads[id] = m
	}
	return nil
}
