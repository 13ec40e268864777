package managed

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/option"

	"github.com/envworker/envworker/internal/worker"
	"github.com/envworker/envworker/tools"
)

const (
	customDispatcher = "custom"
	// maxPostTimeout is where the limit for posting a result stops growing. A large one needs time on a slow line.
	maxPostTimeout = 4 * time.Minute
	// A result that is refused for a reason that may pass is tried for a second or two, and for about a minute if the
	// refusal does not blame its content.
	fewRefusals  = 5
	manyRefusals = 10
)

// dispatcher is a tool as the SDK's runner sees it. See feed.
type dispatcher struct {
	item *item
	name string
}

// dispatchers has one for all custom tools. Sandbox tools keep their names, by which the runner knows what may run side
// by side.
func (it *item) dispatchers() []anthropic.BetaTool {
	all := []anthropic.BetaTool{dispatcher{it, customDispatcher}}
	for _, tool := range tools.Sandboxed() {
		all = append(all, dispatcher{it, tool.Name})
	}
	return all
}

func (d dispatcher) Name() string      { return d.name }
func (dispatcher) Description() string { return "" }

func (dispatcher) InputSchema() anthropic.BetaToolInputSchemaParam {
	return anthropic.BetaToolInputSchemaParam{}
}

// Execute returns once the call has been dealt with. Meanwhile the runner holds back those that must follow it.
func (d dispatcher) Execute(ctx context.Context, input json.RawMessage) ([]anthropic.BetaToolResultBlockParamContentUnion, error) {
	var reference struct{ ID string }
	if err := json.Unmarshal(input, &reference); err != nil {
		return nil, err
	}
	if u := d.item.feed.lookup(reference.ID); u != nil { // or else its result has just come in
		d.item.begin(u)
		defer context.AfterFunc(ctx, func() { u.stop(context.Cause(ctx)) })()
		<-u.done
	}
	return nil, nil
}

// begin answers a call in the background, unless that has begun.
func (it *item) begin(u *use) {
	u.begun.Do(func() {
		var ctx context.Context
		ctx, u.stop = context.WithCancelCause(it.serving)
		u.done = make(chan struct{})
		it.working.Go(func() {
			defer close(u.done)
			defer u.stop(nil)
			it.answer(ctx, u)
		})
	})
}

// answer runs a call and posts its result. ctx ends when the session no longer waits for the call, or serving ends.
func (it *item) answer(ctx context.Context, u *use) {
	result, err := it.execute(ctx, u)
	if err == nil {
		if err = it.deliver(ctx, u, result); err != nil && it.serving.Err() == nil {
			it.keepNotes(u)
		}
	}
	if err == nil {
		it.refresh()
	} else if errors.Is(err, worker.ErrDraining) {
		<-ctx.Done() // it runs after the restart, and the calls behind it wait too
	}
	if err != nil && it.serving.Err() != nil {
		it.owing.Store(true)
	}
}

// keepNotes leaves for the next result the notes of one that the agent will never see.
func (it *item) keepNotes(u *use) {
	if session, err := it.worker.Session(it.id); err == nil {
		for _, note := range u.notes {
			session.Note(note)
		}
	}
}

// execute returns the call's result. An error means that there is none for this item to deliver.
func (it *item) execute(ctx context.Context, u *use) (tools.Result, error) {
	it.lease.awaitCheck(ctx)
	space, err := it.workspace(ctx)
	if err == nil && !u.custom {
		space.calls.Add(1)
		defer space.calls.Add(-1)
		space.provide(ctx, false)
	}
	switch {
	case ctx.Err() != nil:
		return tools.Result{}, ctx.Err()
	case errors.Is(err, worker.ErrDraining):
		return tools.Result{}, err
	case err != nil:
		it.log.Error("cannot open the session", "error", err)
		it.feed.disregard(u.ID)
		if _, past, open := it.feed.view(); !open[u.ID].IsZero() && (it.resumed || past.answered.After(past.turnEnd)) {
			return tools.Errorf("This call may have run earlier, and the worker cannot set up this session to find out: %v", err), nil
		}
		return tools.Errorf("The worker cannot set up this session, so the call did not run: %v", err), nil
	case !it.lease.live():
		return tools.Result{}, it.giveUp()
	case isClosed(u.interrupted.Done()):
		return tools.Errorf("The user interrupted this call."), nil
	}

	waiting := space.session.Notes()
	result, err := it.call(ctx, space, u)
	u.notes = slices.DeleteFunc(waiting, func(note string) bool { return !strings.Contains(result.Text(), "["+note+"]") })
	switch {
	case errors.Is(err, worker.ErrUnknownSession):
		return tools.Errorf("An operator removed this session's sandbox and files. The call may have run in part. The next one gets a new sandbox."), nil
	case errors.Is(err, worker.ErrDraining) || err != nil && it.life.Err() != nil:
		return result, err
	case err != nil:
		return tools.Errorf("The worker cannot run this call: %v", err), nil
	case !u.custom && u.Name != "read" && u.Name != "glob" && u.Name != "grep":
		problems := space.saveMemory(it.life)
		result, u.notes = result.WithNotes(problems...), append(u.notes, problems...)
	}
	return result, nil
}

func (it *item) call(ctx context.Context, space *workspace, u *use) (tools.Result, error) {
	waiting, stopWaiting := context.WithCancel(ctx)
	defer stopWaiting()
	defer context.AfterFunc(u.interrupted, stopWaiting)()
	run := space.session.Call
	if space.doubts(u.ID) {
		run = space.session.Recall
	}
	result, err := run(waiting, u.Call)
	if err == nil || waiting.Err() == nil || errors.Is(err, worker.ErrDraining) {
		return result, err
	}
	// The next delivery joins a call that still runs, and at a shutdown the worker has already dealt with it.
	if cause := context.Cause(ctx); !errors.Is(cause, errSuperseded) && !errors.Is(cause, errShutdown) {
		space.session.Cancel(u.ID)
	}
	if err := it.life.Err(); err != nil {
		return result, err
	}
	return space.session.Recall(it.life, u.Call)
}

// giveUp ends the item because its lease has run out by our clock, as it does when the process has been paused.
func (it *item) giveUp() error {
	it.end(errLeaseLost)
	return errLeaseLost
}

// deliver posts a result for as long as the session waits for it and the lease is live. A second post is ignored, so
// trying again is safe.
func (it *item) deliver(ctx context.Context, u *use, result tools.Result) error {
	wanted, mayHaveArrived := ctx, false
	wait, timeout, refusals, replaced := newPause(requestTimeout), requestTimeout, 0, false
	for {
		if !it.lease.live() {
			return it.giveUp()
		}
		ignored, err := it.post(u, result, timeout)
		if err == nil {
			if ignored && !mayHaveArrived {
				it.keepNotes(u)
			}
			it.feed.delivered(u.ID)
			return nil
		}
		if it.life.Err() != nil {
			return err
		}
		it.log.Warn("cannot post a result", "call", u.ID, "error", err)
		timeout, mayHaveArrived = min(2*timeout, maxPostTimeout), mayHaveArrived || statusOf(err)/100 != 4

		if status := statusOf(err); isRefusal(err) && status != http.StatusUnauthorized && status != http.StatusConflict {
			if refusals++; refusals == 1 {
				it.feed.recheck() // an archived session shows only in this way
			}
			invalid := status == http.StatusBadRequest && isServices(err)
			switch {
			case replaced && invalid && refusals >= fewRefusals:
				return err
			case replaced, !invalid && status != http.StatusRequestEntityTooLarge && refusals < manyRefusals:
			case invalid && u.Thread != "" && refusals < fewRefusals:
				// The service may not know of a subagent's call yet.
			default:
				// The call stays open after a refusal, so it needs some result.
				result = tools.Errorf("The call ran, but the service refused its result. Ask for less at a time. %.500v", err).WithNotes(u.notes...)
				refusals, replaced = 1, true
				continue
			}
		}
		if !sleep(wanted, wait.after(err)) {
			// When it is we who are leaving, the session still waits.
			if cause := context.Cause(ctx); wanted != ctx || !errors.Is(cause, errShutdown) && !errors.Is(cause, errStopRequested) {
				return err
			}
			var cancel context.CancelFunc
			wanted, cancel = context.WithTimeout(it.life, shutdownGrace/2)
			defer cancel() // reached at most once
		}
	}
}

// post reports whether the service ignored the result, as it does when the call has one already.
func (it *item) post(u *use, result tools.Result, timeout time.Duration) (ignored bool, _ error) {
	type resultEvent struct {
		Type      string `json:"type"`
		ToolUse   string `json:"tool_use_id,omitempty"`
		CustomUse string `json:"custom_tool_use_id,omitempty"`
		tools.Result
	}
	event := resultEvent{Type: "user.tool_result", ToolUse: u.ID, Result: result}
	if u.custom {
		event = resultEvent{Type: "user.custom_tool_result", CustomUse: u.ID, Result: result}
	}
	body, err := json.Marshal(map[string][]resultEvent{"events": {event}})
	if err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(it.life, timeout)
	defer cancel()
	var echo []byte
	_, err = it.client.Beta.Sessions.Events.Send(ctx, it.id, anthropic.BetaSessionEventSendParams{},
		it.auth, option.WithRequestBody("application/json", body), option.WithResponseBodyInto(&echo))
	var taken page[struct{}]
	// A long reply repeats the result, and is not worth decoding.
	return err == nil && len(echo) < 1<<10 && json.Unmarshal(echo, &taken) == nil && taken.Data != nil && len(taken.Data) == 0, err
}
