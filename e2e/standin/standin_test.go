package standin_test

import (
	"context"
	"log/slog"
	"maps"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/lib/environments"
	"github.com/anthropics/anthropic-sdk-go/v2/option"

	"github.com/envworker/envworker/e2e/standin"
)

// The SDK's own worker is the check that the stand-in speaks the service's protocol.
func TestOfficialWorkerCompletesASession(t *testing.T) {
	for name, options := range map[string]standin.Options{
		"usual":  {},
		"quirks": {PollStartsLease: true, QuietCalls: true, NeverRequeue: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			service := standin.New(options)
			defer service.Close()
			dir := t.TempDir()
			notes := service.NewStore("notes", map[string]string{"/a.md": "one\n", "/old.md": "stale\n"})
			rules := service.NewStore("rules", map[string]string{"/deep/r.md": "be kind\n"})
			notes.MountPath, rules.MountPath = filepath.Join(dir, "notes"), filepath.Join(dir, "rules")
			session := service.NewSession(standin.Spec{
				Skills:         []*standin.Skill{service.NewSkill("greet", map[string]string{"run.sh": "#!/bin/sh\necho hello\n"})},
				SubagentSkills: []*standin.Skill{service.NewSkill("helper", map[string]string{"SKILL.md": "helps\n"})},
				Stores:         []*standin.Store{notes},
				ReadOnlyStores: []*standin.Store{rules},
			})
			first := session.Start(standin.Bash("skills/greet/run.sh; cat skills/helper/SKILL.md notes/a.md rules/deep/r.md"))

			var worker sync.WaitGroup
			defer worker.Wait()
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			worker.Go(func() {
				client := anthropic.NewClient(option.WithoutEnvironmentDefaults(), option.WithBaseURL(service.URL))
				err := environments.NewEnvironmentWorker(client, environments.EnvironmentWorkerOptions{
					EnvironmentID: standin.EnvironmentID, EnvironmentKey: standin.Key, Workdir: dir,
					MaxIdle: new(50 * time.Millisecond), Logger: slog.New(slog.DiscardHandler),
				}).Run(ctx)
				if err != nil {
					t.Error(err)
				}
			})
			expect := func(call *standin.Call, want string) {
				t.Helper()
				if result, err := call.Wait(ctx); err != nil || strings.TrimSpace(result.Text()) != want {
					t.Fatalf("got %q, %v; want %q", result.Text(), err, want)
				}
			}
			expect(first, "hello\nhelps\none\nbe kind")

			gated := standin.Bash("echo two >> notes/a.md; echo new > notes/b.md; rm notes/old.md; echo done")
			gated.Permission = "ask"
			call := session.Start(gated)
			session.DropStreams()
			call.Confirm(true)
			expect(call, "done")

			delegated := standin.Bash("echo sub")
			delegated.Thread = "sthr_1"
			expect(session.Start(delegated), "sub")

			session.EndTurn()
			if err := session.AwaitWork(ctx, standin.Stopped); err != nil {
				t.Fatal(err)
			}
			if got, want := notes.Contents(), map[string]string{"/a.md": "one\ntwo\n", "/b.md": "new\n"}; !maps.Equal(got, want) {
				t.Errorf("the store holds %q, want %q", got, want)
			}
			if problems := service.Problems(); len(problems) > 0 {
				t.Error(problems)
			}
		})
	}
}
