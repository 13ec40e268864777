//go:build soak

package e2e

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"reflect"
	"regexp"
	"strings"
	"time"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/internal/hub"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

const soakTools = `[{"type": "agent_toolset_20260401", "configs": [{"name": "edit", "permission_policy": {"type": "always_ask"}}]}]`

// soakAgent works in one session. Each of its calls leaves a mark every time that it runs: a line in a file, or a
// visit to the site.
type soakAgent struct {
	*soak
	n       int
	random  *rand.Rand
	session *hub.Session
	made    []soakCall
	deleted bool
}

type soakCall struct {
	tools.Call
	result tools.Result
	// The marks that its result allows.
	least, most int
}

func (s *soak) agent(n int) *soakAgent {
	return &soakAgent{soak: s, n: n, random: rand.New(rand.NewPCG(*soakSeed, uint64(n+100)))}
}

func (a *soakAgent) failf(format string, args ...any) {
	if a.ctx.Err() == nil {
		a.t.Errorf("session %d (%v): %s", a.n, cmp.Or(a.session, new(hub.Session)).ID, fmt.Sprintf(format, args...))
	}
}

// ask sends a request again for as long as the hub says to.
func (a *soakAgent) ask(what string, request func(context.Context) error) bool {
	ctx, cancel := context.WithTimeout(a.ctx, rig.Patience)
	defer cancel()
	err := request(ctx)
	for ; link.TypeOf(err) == link.Unavailable; err = request(ctx) {
		time.Sleep(50 * time.Millisecond)
	}
	if err != nil {
		a.failf("%s got no answer: %v", what, err)
	}
	return err == nil
}

func (a *soakAgent) live(thenDelete bool) {
	request := link.CreateRequest{Key: fmt.Sprint("soak-", a.n), Tools: []byte(soakTools)}
	if a.n%2 == 0 {
		request.Metadata = map[string]string{"envworker.profile": "debian"}
	}
	if !a.ask("create", func(ctx context.Context) (err error) { a.session, err = a.Hub.Client.Create(ctx, request); return err }) {
		return
	}
	if _, ok := a.repeat("first", "echo END > edited"); !ok {
		return
	}
	for i := range soakCalls {
		if a.moments[a.sent.Add(1)] {
			select {
			case a.due <- struct{}{}:
			case <-a.ctx.Done():
			}
		}
		if !a.step(fmt.Sprintf("c%02d", i)) {
			return
		}
	}
	a.finish(thenDelete)
}

// step makes a new call of a random kind.
func (a *soakAgent) step(id string) bool {
	mark, done := "echo "+id+" >> /workspace/ledger; ", "echo done "+id
	call, want := rig.BashCall(id, mark+done), "done "+id
	switch kind := a.random.IntN(100); {
	case kind < 20:
		call = rig.BashCall(id, fmt.Sprintf("sleep 0.%03d; %s sleep 0.%03d; %s", a.random.IntN(150), mark, a.random.IntN(150), done))
	case kind < 23:
		call = rig.BashCall(id, mark+"seq 40000; "+done) // which spills
	case kind < 26:
		call = rig.BashCall(id, mark+"sleep 600 & "+done)
	case kind < 29:
		call.Thread = "aide"
	case kind < 37:
		// The worker carries the connection, so a fault may well break that, but not the command.
		call = rig.BashCall(id, fmt.Sprintf(`%s (exec 3<>/dev/tcp/%s && printf 'GET / HTTP/1.0\r\n\r\n' >&3 && cat <&3); %s`,
			mark, strings.Replace(a.site, ":", "/", 1), done))
	case kind < 45:
		call.Name, call.Input = "web_fetch", rig.Input{"url": fmt.Sprintf("http://%s/%d/%s", a.site, a.n, id)}.JSON()
	case kind < 60:
		call.Name, call.Input, want = "write", rig.Input{"file_path": "written/" + id, "content": id + "\n"}.JSON(), ""
	case kind < 68:
		call.Name, call.Input, want = "edit", rig.Input{"file_path": "edited", "old_string": "END", "new_string": id + "\nEND"}.JSON(), ""
	}
	made, ok := a.make(call, call.Name != "edit" || a.random.IntN(4) > 0)
	if ok && !made.result.IsError && !strings.Contains(made.result.Text(), want) {
		a.failf("%s %s gave %.500q", id, call.Input, made.result.Text())
	}
	a.made = append(a.made, made)
	if ok && a.random.IntN(10) == 0 {
		earlier := a.made[a.random.IntN(len(a.made))]
		again, ok := a.send(earlier.Call)
		if a.count("sent again, with the same result"); ok && !reflect.DeepEqual(again, earlier.result) {
			a.failf("%s gave %.500q, and then %.500q", earlier.ID, earlier.result.Text(), again.Text())
		}
	}
	if a.random.IntN(100) == 0 {
		time.Sleep(500 * time.Millisecond) // long enough to be frozen
	}
	return ok
}

func (a *soakAgent) send(call tools.Call) (result tools.Result, ok bool) {
	ok = a.ask(call.ID, func(ctx context.Context) (err error) { result, err = a.session.Call(ctx, call); return err })
	return result, ok
}

var soakParticulars = regexp.MustCompile(`(?s)^\[.*\]\n|[a-z0-9]{16,}|[0-9]+`)

// make sends a call, answers it if it is held, and judges its result.
func (a *soakAgent) make(call tools.Call, allow bool) (made soakCall, ok bool) {
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		if call.Name == "edit" {
			a.confirm(call.ID, allow)
		}
	}()
	made.Call = call
	made.result, ok = a.send(call)
	<-answered
	text := made.result.Text()
	switch {
	case !ok:
		return made, false
	case !allow:
		rig.Contains(a.t, text, "it was denied")
		a.count("result: denied")
		return made, true
	case !made.result.IsError:
		made.least, made.most = 1, 1
		a.count("result: done")
		return made, true
	case strings.Contains(text, "may have run"):
		made.most = 1
	case !strings.Contains(text, "did not run"):
		a.failf("%s %s failed without saying whether it ran: %.500q", call.ID, call.Input, text)
	}
	// What runs in the worker itself dies with it.
	if !a.damaged.Load() && call.Name != "web_fetch" {
		a.failf("%s %s failed, though no sandbox was harmed: %.500q", call.ID, call.Input, text)
	}
	a.count(fmt.Sprintf("result: %.200s", soakParticulars.ReplaceAllString(text, "")))
	return made, true
}

func (a *soakAgent) confirm(id string, allow bool) {
	a.ask("the confirmation of "+id, func(ctx context.Context) error {
		if held, err := a.session.Held(ctx); err != nil {
			return err
		} else if len(held) == 0 {
			return link.Errorf(link.Unavailable, "it is not held yet")
		}
		err := a.session.Confirm(ctx, id, allow, "")
		if link.TypeOf(err) == link.NotFound {
			return nil // an answer that was sent again, to a later worker; the call's result shows whether it held
		}
		return err
	})
}

// repeat runs a command that can be run again, until no fault gets in its way.
func (a *soakAgent) repeat(name, command string) (string, bool) {
	var result tools.Result
	for range 10 {
		var ok bool
		if result, ok = a.send(rig.BashCall(hub.NewCallID(), command)); !ok || !result.IsError {
			return result.Text(), ok
		}
	}
	a.failf("the %s command keeps failing: %.500q", name, result.Text())
	return "", false
}

// finish holds the marks against the results.
func (a *soakAgent) finish(thenDelete bool) {
	text, ok := a.repeat("last", "cd /workspace && cat edited && { cat ledger written/* 2>/dev/null; true; }")
	if !ok {
		return
	}
	marks := map[string]int{}
	for line := range strings.Lines(text) {
		marks[strings.TrimSpace(line)]++
	}
	for _, call := range a.made {
		a.mu.Lock()
		runs := marks[call.ID] + a.visits[fmt.Sprintf("/%d/%s", a.n, call.ID)]
		a.mu.Unlock()
		if runs < call.least || runs > call.most {
			a.failf("%s %s left %d marks, and its result was %.500q", call.ID, call.Input, runs, call.result.Text())
		}
	}
	if a.deleted = thenDelete; thenDelete {
		a.ask("delete", func(ctx context.Context) error {
			if err := a.session.Delete(ctx); link.TypeOf(err) != link.NotFound { // as it is if a fault took the first answer
				return err
			}
			return nil
		})
	}
}
