package worker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/internal/durable"
	"github.com/envworker/envworker/tools"
)

const (
	heldVersion = 1
	heldDir     = "held" // in a session's directory, with ID.json for each call
	// maxHeldBytes bounds the inputs of a session's held calls together, so that their list fits in one message.
	maxHeldBytes = tools.MaxMessageBytes / 2
	// maxReasonChars bounds the message of a denial.
	maxReasonChars = 10_000
	// keptAnswers is how many answers are remembered after their calls end, for a hub that sends one again.
	keptAnswers = maxRunning
)

// confirmations are a session's calls that need one. The session's mu guards them.
type confirmations struct {
	held     map[string]*heldCall // by ID, from when they are held until they have a result
	answered []*heldCall          // the latest to leave held, without their inputs
}

// heldCall is kept in a file, so that after a restart what is confirmed is still the very call that was shown.
type heldCall struct {
	Version int        `json:"version"`
	Call    tools.Call `json:"call"`
	Since   time.Time  `json:"since"`
	Answer  *answer    `json:"answer,omitempty"`

	decided chan struct{} // closed once Answer is set
}

type answer struct {
	Allow  bool   `json:"allow"`
	Reason string `json:"reason,omitempty"` // why it does not run
	Boot   string `json:"boot"`
}

// awaitAnswer holds a call, and returns nil once it is allowed.
func (s *Session) awaitAnswer(ctx context.Context, call tools.Call) error {
	h, err := s.hold(ctx, call)
	if err != nil {
		return err
	}
	// An open call keeps its session, so one that everybody has forgotten must end.
	limit := s.w.settings.Load().Lifecycle.DeleteAfter
	select {
	case <-h.decided:
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(time.Until(h.Since.Add(limit))):
		if err := s.answer(call.ID, answer{Reason: fmt.Sprintf("nobody confirmed it within %v", limit)}); err != nil && !errors.Is(err, ErrUnknownCall) {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !h.Answer.Allow {
		return errors.New(h.Answer.Reason)
	}
	return nil
}

func (s *Session) hold(ctx context.Context, call tools.Call) (*heldCall, error) {
	event := s.callEvent(audit.Confirmation, call)
	event.Action, event.Input = "hold", call.Input
	s.mu.Lock()
	defer s.mu.Unlock()
	if h := s.held[call.ID]; h != nil {
		return h, nil // from before a restart
	}
	if err := cmp.Or(context.Cause(s.life), context.Cause(ctx)); err != nil {
		return nil, err
	}
	size := len(call.Input)
	for _, h := range s.held {
		size += len(h.Call.Input)
	}
	if size > maxHeldBytes {
		return nil, fmt.Errorf("it needs a confirmation, and a session's held calls can have %d MiB of input together", maxHeldBytes>>20)
	}
	h := &heldCall{Version: heldVersion, Call: call, Since: time.Now(), decided: make(chan struct{})}
	if err := s.saveHeldLocked(*h, event); err != nil {
		return nil, err
	}
	s.held[call.ID] = h
	return h, nil
}

func (s *Session) heldPath(callID string) string {
	return filepath.Join(s.dir, heldDir, callID+".json")
}

// saveHeldLocked puts a step in the audit log and on disk, before it takes effect.
func (s *Session) saveHeldLocked(h heldCall, event audit.Event) error {
	if err := s.w.audit.Record(event); err != nil {
		return fmt.Errorf("the worker cannot write its audit log: %w", err)
	}
	var data strings.Builder
	encoder := json.NewEncoder(&data)
	encoder.SetEscapeHTML(false) // so that an input keeps its size
	path := s.heldPath(h.Call.ID)
	err := errors.Join(encoder.Encode(h), os.MkdirAll(filepath.Dir(path), 0o700))
	if err == nil {
		err = durable.Replace(path, []byte(data.String()))
	}
	// If a crash of the host took an answer, a call that had run could be confirmed and run again.
	if err == nil && h.Answer != nil {
		err = durable.Sync(path, filepath.Dir(path))
	}
	if err != nil {
		return fmt.Errorf("the worker cannot record it: %w", err)
	}
	return nil
}

// Held returns the calls that wait for Confirm, oldest first.
func (s *Session) Held() []tools.Call {
	s.mu.Lock()
	defer s.mu.Unlock()
	var waiting []*heldCall
	for _, h := range s.held {
		if h.Answer == nil {
			waiting = append(waiting, h)
		}
	}
	slices.SortFunc(waiting, func(a, b *heldCall) int { return a.Since.Compare(b.Since) })
	calls := make([]tools.Call, len(waiting))
	for i, h := range waiting {
		calls[i] = h.Call
	}
	return calls
}

// Confirm allows a held call, or denies it with a message for the agent. The first answer stands, and giving it again
// does nothing.
func (s *Session) Confirm(callID string, allow bool, message string) error {
	given := answer{Allow: allow}
	if message = strings.TrimSpace(message); len([]rune(message)) > maxReasonChars {
		return fmt.Errorf("%w: a message has at most %d characters", ErrInvalid, maxReasonChars)
	} else if allow {
		given.Reason = message // for the audit log alone
	} else {
		given.Reason = strings.TrimSuffix("it was denied: "+message, ": ")
	}
	return s.answer(callID, given)
}

func (s *Session) answer(callID string, given answer) error {
	event := s.Event(audit.Confirmation)
	s.mu.Lock()
	defer s.mu.Unlock()
	h := s.held[callID]
	if i := slices.IndexFunc(s.answered, func(h *heldCall) bool { return h.Call.ID == callID }); h == nil && i >= 0 {
		h = s.answered[i]
	}
	switch {
	case s.life.Err() != nil:
		return context.Cause(s.life)
	case h == nil:
		return fmt.Errorf("%w on hold: %.140q", ErrUnknownCall, callID)
	case h.Answer == nil:
	case h.Answer.Allow == given.Allow:
		return nil
	case h.Answer.Allow:
		return fmt.Errorf("%w on hold: %s was allowed already", ErrUnknownCall, callID)
	default:
		return fmt.Errorf("%w on hold: %s will not run, because %s", ErrUnknownCall, callID, h.Answer.Reason)
	}
	event.Call, event.Thread, event.Tool, event.Action, event.Detail = callID, h.Call.Thread, h.Call.Name, "deny", given.Reason
	if given.Boot = s.w.bootID; given.Allow {
		event.Action = "allow"
	}
	answered := *h
	answered.Answer = &given
	if err := s.saveHeldLocked(answered, event); err != nil {
		return err
	}
	h.Answer = &given
	close(h.decided)
	return nil
}

// withdraw denies a call that is held, on behalf of Cancel, and reports whether it was.
func (s *Session) withdraw(callID string) bool {
	return slices.ContainsFunc(s.Held(), func(call tools.Call) bool { return call.ID == callID }) &&
		s.answer(callID, answer{Reason: errCancelled.Error()}) == nil
}

// releaseLocked forgets the confirmation of a call whose result is in the journal.
func (s *Session) releaseLocked(callID string) {
	h := s.held[callID]
	if h == nil {
		return
	}
	delete(s.held, callID)
	_ = os.Remove(s.heldPath(callID)) // the next start tries again
	if h.Call.Input = nil; h.Answer != nil {
		s.answered = append(s.answered[max(len(s.answered)-keptAnswers+1, 0):], h)
	}
}

// resumeHeld takes up the calls that an earlier worker held, whether or not anybody still waits for them.
func (s *Session) resumeHeld() error {
	dir := filepath.Join(s.dir, heldDir)
	entries, _ := os.ReadDir(dir) // most sessions have none
	for _, entry := range entries {
		path, h := filepath.Join(dir, entry.Name()), &heldCall{decided: make(chan struct{})}
		data, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if err = json.Unmarshal(data, h); h.Version > heldVersion {
			return fmt.Errorf("%s has format %d: %w", path, h.Version, errNewerFormat)
		} else if err != nil || path != s.heldPath(h.Call.ID) {
			_ = os.Remove(path) // it was half written, so it had not taken effect
			continue
		}
		if h.Answer != nil {
			close(h.decided)
		}
		s.mu.Lock()
		s.held[h.Call.ID] = h
		s.mu.Unlock()
		// The journal of an earlier boot may lack a call that ran.
		mayHaveRun := h.Answer != nil && h.Answer.Allow && h.Answer.Boot != s.w.bootID
		r, _, err := s.join(s.life, h.Call, !mayHaveRun)
		if err != nil {
			s.log.Error("cannot take up a held call", "call", h.Call.ID, "error", err)
		}
		if r == nil {
			s.mu.Lock()
			s.releaseLocked(h.Call.ID)
			s.mu.Unlock()
		}
	}
	return nil
}
