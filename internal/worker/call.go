package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/internal/journal"
	"github.com/envworker/envworker/internal/telemetry"
	"github.com/envworker/envworker/tools"
)

const (
	// maxRunning bounds the calls of one session that have no result yet.
	maxRunning = 256
	// fileToolLimit is for a file tool that is stuck in the kernel, past its own limit.
	fileToolLimit = 6 * time.Minute
	spillLimit    = 2 * time.Minute
	// syncAfter is how long a call runs before its start is put on disk. A shorter one is spared the write, unless it
	// reaches outside its sandbox.
	syncAfter = 250 * time.Millisecond

	mayHaveRun = "This call may have run, in whole or in part, but its result was lost when a worker or its sandbox stopped. " +
		"It was not run again. Check what it did before you repeat it."
)

var errCancelled = errors.New("the call was cancelled")

// run is a call that has no result yet.
type run struct {
	tools.Call
	cancel context.CancelCauseFunc
	done   chan struct{} // closed once result or err is set
	result tools.Result
	err    error // ErrDraining or ErrUnknownSession

	// The session's mu guards these, which only the call's own goroutine writes.
	started bool // it is in the journal
	inside  bool // it has gone to a sandbox

	sync    func() error // puts its start on disk, once; nil if an earlier worker started it
	syncing *time.Timer
}

// Call returns a call's one result. An ID that is known joins its call, or gets the stored result. When ctx ends the
// wait does, but not the call. An error means that there is no result yet.
func (s *Session) Call(ctx context.Context, call tools.Call) (tools.Result, error) {
	return s.await(ctx, call, true)
}

// Recall is Call for a call that may have run without the journal knowing, as before a crash of the host.
func (s *Session) Recall(ctx context.Context, call tools.Call) (tools.Result, error) {
	return s.await(ctx, call, false)
}

func (s *Session) await(ctx context.Context, call tools.Call, mayStart bool) (tools.Result, error) {
	err := tools.CheckID("call ID", call.ID)
	if call.Thread != "" {
		err = cmp.Or(err, tools.CheckID("thread ID", call.Thread))
	}
	if len(call.Input) > tools.MaxMessageBytes {
		err = fmt.Errorf("the input is over %d MiB", tools.MaxMessageBytes>>20)
	}
	if err != nil {
		return tools.Result{}, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	r, stored, err := s.join(ctx, call, mayStart)
	if r == nil {
		return stored, err
	}
	select {
	case <-r.done:
		return r.result, r.err
	case <-ctx.Done():
		return tools.Result{}, context.Cause(ctx)
	}
}

// join returns the call's run, which it begins if need be, or else the stored result.
func (s *Session) join(ctx context.Context, call tools.Call, mayStart bool) (r *run, stored tools.Result, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r := s.running[call.ID]; r != nil {
		return r, stored, nil
	}
	if err := cmp.Or(context.Cause(s.life), s.openJournalLocked()); err != nil {
		return nil, stored, err
	}
	earlier, known := s.journal.Find(call.ID)
	if earlier.Done {
		stored, err = s.journal.Result(earlier)
		return nil, stored, err
	}
	if len(s.running) >= maxRunning {
		return nil, stored, fmt.Errorf("%w: it has %d calls under way; wait for one to end", ErrBusy, maxRunning)
	}
	s.w.mu.Lock()
	defer s.w.mu.Unlock()
	if s.w.draining {
		return nil, stored, ErrDraining
	}
	s.w.calls++

	r = &run{Call: call, done: make(chan struct{})}
	s.running[call.ID] = r
	ctx, r.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	do := s.execute
	if known || !mayStart {
		do = func(ctx context.Context, r *run) (tools.Result, error) { return s.resume(ctx, r, earlier.Sandbox) }
	}
	go s.see(ctx, r, do)
	return r, stored, nil
}

func (s *Session) openJournalLocked() (err error) {
	if s.journal == nil {
		s.journal, err = journal.Open(filepath.Join(s.dir, journalFile))
	}
	return err
}

// see sees a call through to its recorded result.
func (s *Session) see(ctx context.Context, r *run, do func(context.Context, *run) (tools.Result, error)) {
	defer r.cancel(nil)
	defer context.AfterFunc(s.life, func() { r.cancel(context.Cause(s.life)) })()
	began := time.Now()
	ctx, observe := telemetry.StartCall(ctx, s.id, r.Call, s.profileName)
	result, err := do(ctx, r)
	if r.syncing != nil {
		r.syncing.Stop()
	}
	switch {
	case s.life.Err() != nil:
		r.err = context.Cause(s.life)
	case errors.Is(err, ErrDraining) && !r.started:
		r.err = ErrDraining
	case err != nil && r.started:
		result = tools.Errorf("The call did not finish, and may have run in part: %v", err)
	case err != nil:
		result = tools.Errorf("The call did not run: %v", err)
	}
	if r.err != nil {
		result = tools.Errorf("%v", r.err)
	}
	event := s.callEvent(audit.Result, r.Call)
	if r.err == nil {
		r.result = s.conclude(r, result)
		result = r.result
	}
	if event.IsError, event.Output, event.Duration = result.IsError, result.Text(), time.Since(began); !r.started {
		event.Input = r.Input
	}
	if err := s.w.audit.Record(event); err != nil {
		s.log.Error("cannot write the audit log", "error", err)
	}
	observe(result)

	s.mu.Lock()
	delete(s.running, r.ID)
	s.mu.Unlock()
	s.w.mu.Lock()
	s.w.calls--
	s.w.mu.Unlock()
	close(r.done)
}

// conclude adds the notes that wait, and records the result.
func (s *Session) conclude(r *run, result tools.Result) tools.Result {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.deleted() { // its directory is going
		return result
	}
	told := s.record.tell(&result)
	if err := s.journal.Finish(r.ID, result); err != nil {
		s.log.Error("cannot record a result", "call", r.ID, "error", err)
		s.unwritten = true
	} else if b := s.currentBox(); b != nil && r.inside {
		b.guest.Forget(r.ID)
	}
	s.releaseLocked(r.ID)
	s.record.Calls, s.record.Used, s.stale = s.journal.Len(), time.Now(), true
	if told {
		s.keepLocked()
	}
	return result
}

func (s *Session) callEvent(kind audit.Type, call tools.Call) audit.Event {
	event := s.Event(kind)
	event.Call, event.Thread, event.Tool = call.ID, call.Thread, fmt.Sprintf("%.200s", call.Name)
	return event
}

// execute runs a call that has never started.
func (s *Session) execute(ctx context.Context, r *run) (result tools.Result, err error) {
	outside, err := s.permit(ctx, r.Call)
	if err != nil {
		return result, err
	}
	if outside == nil {
		err = s.use(ctx, func(b *box) error {
			if err = s.commit(ctx, r, b.ID); err == nil {
				result, err = s.runInside(ctx, r, b)
			}
			return err
		})
		return result, err
	}
	defer s.Hold()()
	if err := s.commit(ctx, r, ""); err != nil {
		return result, err
	}
	if err := s.syncStarts(); err != nil {
		return tools.Errorf("The call did not run: the worker cannot record it: %v", err), nil
	}
	return s.spill(ctx, r.ID, outside(ctx)), nil
}

// resume joins a call that an earlier worker sent to a sandbox which still lives. Its guest runs no ID twice.
func (s *Session) resume(ctx context.Context, r *run, sandbox string) (result tools.Result, err error) {
	result = tools.Errorf(mayHaveRun)
	if b := s.currentBox(); b == nil || b.ID != sandbox {
		return result, nil
	}
	err = s.use(ctx, func(b *box) error {
		if b.ID == sandbox {
			s.mu.Lock()
			r.started, r.inside = true, true
			s.mu.Unlock()
			result, err = s.runInside(ctx, r, b)
		}
		return err
	})
	if err != nil && !r.started && !errors.Is(err, ErrDraining) {
		return result.WithNotes(err.Error()), nil
	}
	return result, err
}

// commit records that a call is about to run. If that fails, it must not.
func (s *Session) commit(ctx context.Context, r *run, sandbox string) error {
	event := s.callEvent(audit.Call, r.Call)
	event.Input = r.Input
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := cmp.Or(context.Cause(s.life), context.Cause(ctx)); err != nil {
		return err
	}
	if err := s.w.audit.Record(event); err != nil {
		return fmt.Errorf("the worker cannot write its audit log: %w", err)
	}
	if err := s.journal.Start(r.ID, sandbox); err != nil {
		return fmt.Errorf("the worker cannot record it: %w", err)
	}
	r.started, r.inside = true, sandbox != ""
	r.sync = sync.OnceValue(func() error { return s.sync(recordFile, journalFile) })
	r.syncing = time.AfterFunc(syncAfter, func() { _ = r.sync() }) // it logs a failure
	return nil
}

// syncStarts comes before anything leaves for another host, where its effects would outlast a crash of this one. Only a
// link needs it: Managed Agents lists the calls that are open, but a control plane that crashed too takes them for new.
func (s *Session) syncStarts() (err error) {
	var syncs []func() error
	s.mu.Lock()
	for _, r := range s.running {
		if r.sync != nil && s.record.Driver == Link {
			syncs = append(syncs, r.sync)
		}
	}
	s.mu.Unlock()
	for _, sync := range syncs {
		err = cmp.Or(err, sync())
	}
	return err
}

func (s *Session) runInside(ctx context.Context, r *run, b *box) (tools.Result, error) {
	if r.Name != "bash" {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, fileToolLimit, errors.New("it timed out"))
		defer cancel()
	}
	result, err := b.guest.Call(ctx, r.Call)
	if errors.Is(err, guestwire.ErrGone) {
		s.stop(b, lossOf(b)) // so that this result has the note
		return result, guestwire.ErrGone
	}
	if notes := slices.Concat(b.limitNotes(result), b.network.notes()); len(notes) > 0 {
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, note := range notes {
			s.record.note(note)
		}
	}
	return result, err
}

// spill moves long text from a tool outside the sandbox into it.
func (s *Session) spill(ctx context.Context, callID string, result tools.Result) tools.Result {
	text := result.Text()
	if len(text) <= tools.MaxChars || utf8.RuneCountInString(text) <= tools.MaxChars {
		return result
	}
	ctx, cancel := context.WithTimeout(ctx, spillLimit)
	defer cancel()
	var preview string
	err := s.use(ctx, func(b *box) (err error) {
		preview, err = b.guest.Spill(ctx, callID, text)
		return err
	})
	if err != nil {
		preview = tools.Preview([]byte(text[:tools.EndBytes]),
			fmt.Sprintf("Output too long: %d bytes. It could not be saved (%.300v). Ask for less output", len(text), err),
			[]byte(text[len(text)-tools.EndBytes:]))
	}
	media := slices.DeleteFunc(result.Content, func(block tools.Block) bool { return block.Source == nil })
	result.Content = append([]tools.Block{tools.TextBlock(preview)}, media...)
	return result
}

// Cancel stops a call, and reports whether it was under way. The call still gets its one result.
func (s *Session) Cancel(callID string) bool {
	if s.withdraw(callID) {
		return true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if r := s.running[callID]; r != nil {
		r.cancel(errCancelled)
		return true
	}
	// An earlier worker may have started it.
	b := s.currentBox()
	if b == nil || s.openJournalLocked() != nil {
		return false
	}
	earlier, _ := s.journal.Find(callID)
	if earlier.Done || earlier.Sandbox != b.ID {
		return false
	}
	b.guest.Cancel(callID, errCancelled)
	return true
}

func (s *Session) cancelAll(why error, which func(*run) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.running {
		if which(r) {
			r.cancel(why)
		}
	}
}
