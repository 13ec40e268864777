package managed

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/option"

	"github.com/envworker/envworker/tools"
)

// feed stands between the service and the SDK's SessionToolRunner, as middleware on the runner's requests.
//
// The runner knows the rules for which call is due, but it has a fixed set of tools, rounds large numbers in their
// input, tells them neither a call's ID nor its thread, and posts results without regard to our lease. So the feed
// keeps each of our calls as it came, and shows it to the runner as a call to a dispatcher, whose input is the
// call's ID. The dispatcher posts the result itself, and the runner's own post goes nowhere.
type feed struct {
	item     *item
	attached chan struct{} // closed once the session and all its history have been read

	mu       sync.Mutex // guards the fields below
	history  history
	session  snapshot
	atAttach map[string]time.Time // history.runnable when attached was closed
	busy     bool                 // as last told to the item
	warned   bool                 // of a built-in tool that we lack
	plain    *use                 // a call from the stream that was plainly due, until caughtUp
	stream   *stream              // the newest one
	patience time.Duration        // how long the stream may stay silent
}

func newFeed(it *item) *feed {
	return &feed{item: it, attached: make(chan struct{}), history: history{open: map[string]*use{}, voided: map[string]bool{}}, patience: it.config.RecheckAfter}
}

func (f *feed) intercept(r *http.Request, next option.MiddlewareNext) (*http.Response, error) {
	switch {
	case r.Method == http.MethodPost:
		header := http.Header{"Content-Type": {"application/json"}}
		return &http.Response{StatusCode: http.StatusOK, Header: header, Body: io.NopCloser(strings.NewReader("{}")), Request: r}, nil
	case strings.HasSuffix(r.URL.Path, "/events/stream"):
		return f.openStream(r, next)
	case strings.HasSuffix(r.URL.Path, "/events"):
		query := r.URL.Query()
		query.Add("types[]", "user.interrupt")
		r.URL.RawQuery = query.Encode()
		return f.read(r, next, f.readPage)
	default:
		return f.read(r, next, f.readSession)
	}
}

// send makes a request of the runner's. The runner gives up at a refusal, which would strand the session if it came
// from a proxy or a key that is being replaced. So unless the session has ended, it gets an error that it retries.
func (f *feed) send(r *http.Request, next option.MiddlewareNext) (*http.Response, error) {
	response, err := next(r)
	if err == nil && response.StatusCode < http.StatusBadRequest || r.Context().Err() != nil {
		return response, err
	}
	if err != nil {
		f.item.log.Warn("cannot read the session; trying again", "error", err)
		return nil, err
	}
	f.item.log.Warn("cannot read the session; trying again", "status", response.Status)
	if response.StatusCode == http.StatusTooManyRequests || response.StatusCode >= http.StatusInternalServerError {
		return response, nil
	}
	response.Body.Close()
	if ended, _ := f.item.client.hasEnded(r.Context(), f.item.id, f.item.auth); ended {
		f.item.stopServing(anthropic.ErrSessionTerminated)
	}
	return nil, fmt.Errorf("the service answered %s", response.Status)
}

// read passes the body of a reply through edit.
func (f *feed) read(r *http.Request, next option.MiddlewareNext, edit func([]byte) ([]byte, error)) (*http.Response, error) {
	response, err := f.send(r, next)
	if err != nil || response.StatusCode >= http.StatusBadRequest {
		return response, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil {
		body, err = edit(body)
	}
	if err != nil {
		f.item.log.Warn("cannot read the session; trying again", "error", err)
		return nil, err
	}
	edited := *response
	edited.Body, edited.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	return &edited, nil
}

func (f *feed) readSession(body []byte) ([]byte, error) {
	var session snapshot
	if err := json.Unmarshal(body, &session); err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.session.Status == "" {
		f.item.checkDeclarations(&session.Agent)
	}
	f.session = session
	return json.Marshal(struct {
		ID         string          `json:"id"`
		Status     string          `json:"status"`
		AsyncTools json.RawMessage `json:"async_tools,omitzero"`
	}{f.item.id, session.Status, session.AsyncTools})
}

func (f *feed) readPage(body []byte) ([]byte, error) {
	var page struct {
		Data []json.RawMessage `json:"data"`
		Next *string           `json:"next_page"`
	}
	if err := json.Unmarshal(body, &page); err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for i, raw := range page.Data {
		page.Data[i] = f.translateLocked(raw, false)
	}
	if page.Next == nil || *page.Next == "" {
		f.reportLocked()
		// The runner counts idle time from the end of a turn, so it would keep a session without one for ever.
		if len(page.Data) == 0 && f.history.latest.IsZero() {
			page.Data = append(page.Data, json.RawMessage(`{"id":"unused","type":"session.status_idle","stop_reason":{"type":"end_turn"}}`))
		}
	}
	return json.Marshal(page)
}

// translateLocked notes an event, and returns it as the runner should see it.
func (f *feed) translateLocked(raw []byte, live bool) []byte {
	// Events of other types may use our field names otherwise. What does not fit is left out, and the rest is decoded.
	var e event
	_ = json.Unmarshal(raw, &e)
	ours := f.history.open[e.ID] != nil ||
		e.isCall() && e.isCustomCall() != tools.IsSandboxed(e.Name) && f.item.worker.Serves(e.Name)
	if !f.warned && e.Type == "agent.tool_use" && !ours && !strings.HasPrefix(e.Name, "web_") {
		f.warned = true
		f.item.log.Warn("the agent called a built-in tool that this worker lacks, and the session may wait for ever: "+
			"give the agent the toolset agent_toolset_20260401", "tool", fmt.Sprintf("%.200s", e.Name))
	}
	plain, wasInTurn := live && ours && f.history.isPlainlyDue(&e), f.history.inTurn
	if f.history.apply(&e, ours); plain {
		f.plain = f.history.open[e.ID]
	} else if !live {
		f.plain = nil
	}
	// If the item has been stopped from outside, the user's input has queued it again, and another worker would run its
	// calls too.
	midTurnInput := live && wasInTurn && (e.Type == "user.message" || e.Type == "user.tool_confirmation")
	if (midTurnInput || f.history.inTurn && !wasInTurn) && isClosed(f.attached) {
		f.item.lease.check()
	}
	if e.Type == "session.updated" && e.Agent != nil {
		f.item.checkDeclarations(e.Agent)
	}

	var fields map[string]json.RawMessage
	if !e.isCall() && !strings.HasSuffix(e.Type, "tool_result") || json.Unmarshal(raw, &fields) != nil {
		return raw
	}
	// Inputs and results can be large, and the SDK is slow to decode them.
	delete(fields, "content")
	delete(fields, "input")
	delete(fields, "name")
	if ours {
		name := customDispatcher
		if !e.isCustomCall() {
			name = e.Name
		}
		fields["name"], _ = json.Marshal(name) // a string
		fields["input"] = json.RawMessage(`{"id":` + string(fields["id"]) + `}`)
	}
	translated, _ := json.Marshal(fields) // each value is valid JSON
	return translated
}

// reportLocked tells the item when a turn begins or ends, and when it waits for others, which can be for days. The
// events read so far must be all that there are.
func (f *feed) reportLocked() {
	first := !isClosed(f.attached)
	if first {
		f.atAttach = f.history.runnable()
		close(f.attached)
	}
	busy := f.history.inTurn && !f.history.blocked || f.history.status.IsZero() && f.session.Status != "idle"
	if busy = busy && f.session.Status != "terminated"; first || busy != f.busy {
		f.busy = busy
		f.item.setBusy(busy)
	}
}

// caughtUp starts a call that is still plainly due now that all events which came with it have been read. The runner
// would start it too, but sleeps for a millisecond to be sure of that, which is longer than most calls take.
func (f *feed) caughtUp() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if u := f.plain; u != nil && f.history.open[u.ID] == u && !f.history.voided[u.ID] && u.at.After(f.history.turnEnd) {
		f.item.begin(u)
	}
	f.plain = nil
}

func (f *feed) lookup(id string) *use {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.history.open[id]
}

func (f *feed) delivered(id string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.history.answer(id)
}

// disregard keeps a call that we answer without running it from passing for another worker's work.
func (f *feed) disregard(id string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.history.open, id)
}

// view returns what is known now, with no open calls in the history.
func (f *feed) view() (session snapshot, past history, atAttach map[string]time.Time) {
	f.mu.Lock()
	defer f.mu.Unlock()
	past = f.history
	past.open, past.voided = nil, maps.Clone(past.voided)
	return f.session, past, f.atAttach
}

// isQuiet reports whether the turn is over and the service confirms that nothing has happened since.
func (f *feed) isQuiet(ctx context.Context) bool {
	f.mu.Lock()
	busy, latest := f.busy || f.history.inTurn, f.history.latest
	f.mu.Unlock()
	if busy || !isClosed(f.attached) {
		return false
	}
	page, err := fetch[page[event]](ctx, func(ctx context.Context, into option.RequestOption) error {
		_, err := f.item.client.Beta.Sessions.Events.List(ctx, f.item.id, anthropic.BetaSessionEventListParams{
			Limit: anthropic.Int(2), Order: "desc",
			Types: []anthropic.BetaManagedAgentsSessionEventType{"user.message", "session.status_running", "agent.tool_use", "agent.custom_tool_use"},
		}, f.item.auth, into)
		return err
	})
	for _, e := range page.Data {
		if e.At.IsZero() || e.At.After(latest) {
			return false
		}
	}
	return err == nil
}
