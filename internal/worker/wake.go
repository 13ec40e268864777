package worker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/internal/telemetry"
	"github.com/envworker/envworker/sandbox"
	"github.com/envworker/envworker/tools"
)

// setupTailBytes is how much of a failed set-up command's output the agent is shown.
const setupTailBytes = 1800

// wake leaves the session with a sandbox that is awake and set up. It needs the right to change the sandbox.
func (s *Session) wake() error {
	p, err := s.profile()
	if err != nil {
		return err
	}
	if s.currentBox() != nil {
		if err := s.thaw(); err == nil {
			return s.furnish(p)
		} else if !errors.Is(err, guestwire.ErrGone) {
			return err
		}
		s.moveOut(lossOf(s.currentBox()))
	}
	if err := s.takePlace(); err != nil {
		return err
	}
	if err := s.start(p); err != nil {
		s.w.mu.Lock()
		defer s.w.mu.Unlock()
		s.setAwakeLocked(false)
		if s.life.Err() != nil {
			return context.Cause(s.life)
		}
		s.log.Error("cannot start a sandbox", "error", err)
		return fmt.Errorf("the sandbox could not start: %w", err)
	}
	return s.furnish(p)
}

func (s *Session) furnish(p *profile) error {
	if err := s.setUp(p); err != nil {
		return err
	}
	if err := s.restore(); err != nil {
		return err
	}
	s.w.mu.Lock()
	defer s.w.mu.Unlock()
	s.ready = true
	return nil
}

func (s *Session) thaw() error {
	if err := s.takePlace(); err != nil {
		return err
	}
	b := s.currentBox()
	if b.Thaw() != nil {
		b.guest.Close() // its cgroup has gone
	}
	return b.awaitGuest(s.life)
}

// start gives the session a sandbox: a warm one if it has no files yet, or else one on its own disk.
func (s *Session) start(p *profile) error {
	began := time.Now()
	s.mu.Lock()
	pinned, readOnly := s.record.Image, s.record.ReadOnly
	s.mu.Unlock()
	s.w.starting.RLock()
	defer s.w.starting.RUnlock()

	var b *box
	if allocated(s.diskPath()) == 0 {
		if err := s.w.lowDisk(); err != nil {
			return err
		}
		if len(readOnly) == 0 && pinned == "" {
			b = s.w.takeWarm(p)
		}
	}
	warm := b != nil
	if warm {
		if err := os.Rename(b.disk, s.diskPath()); err != nil {
			return errors.Join(err, s.w.discard(b))
		}
	} else {
		var err error
		if b, err = persist(func() (*box, error) { return s.startCold(p, pinned, readOnly) }); err != nil {
			return err
		}
	}
	s.update(func(r *record) { r.Image, r.Sandbox, r.Boot = b.image, b.ID, s.w.bootID })
	s.moveIn(b, true)
	s.announce("started", "")
	telemetry.SandboxStarted(p.name, warm, time.Since(began))
	return nil
}

func (s *Session) startCold(p *profile, pinned string, readOnly []string) (_ *box, err error) {
	mounts := map[string]string{}
	for _, path := range readOnly {
		mounts[path] = s.ReadOnlyDir(path)
		if err := errors.Join(os.MkdirAll(mounts[path], 0o755), os.Chmod(mounts[path], 0o755)); err != nil {
			return nil, err
		}
	}
	var image *sandbox.Image
	if pinned != "" && pinned != p.imageID() {
		if image, err = s.w.runtime.Image(s.life, pinned, sandbox.PullOptions{}); err != nil && !errors.Is(err, sandbox.ErrUnknownImage) {
			return nil, err
		}
	}
	if image == nil {
		if image, err = s.w.prepare(s.life, p, s.w.settings.Load().Pull); err != nil {
			return nil, err
		}
	}
	if pinned != "" && pinned != image.ID {
		s.Note("The worker no longer has the image that this session began with, so its files are now on the current one. Programs may differ.")
	}
	return s.w.startBox(s.life, p, image, s.diskPath(), mounts)
}

// setUp runs the profile's set-up command, once for the session. If the command fails the agent is told, and goes on.
func (s *Session) setUp(p *profile) error {
	s.mu.Lock()
	done, metadata := s.record.SetUp, s.record.Metadata
	s.record.SetUp = done || p.Setup == "" // a command that a reload adds is not for a session that has begun
	s.mu.Unlock()
	if done || p.Setup == "" {
		return nil
	}
	input, err := json.Marshal(guestwire.Setup{Script: p.Setup, Env: setupEnv(s.id, metadata)})
	if err != nil {
		return err
	}
	guest := s.currentBox().guest
	// When the worker closes the command carries on, and the next worker joins it.
	defer context.AfterFunc(s.life, guest.Close)()
	result, err := guest.Call(context.WithoutCancel(s.life), tools.Call{ID: guestwire.SetupTool, Name: guestwire.SetupTool, Input: input})
	if err != nil {
		return cmp.Or(context.Cause(s.life), fmt.Errorf("during the set-up command, %w", err))
	}
	s.update(func(r *record) {
		if r.SetUp = true; result.IsError {
			output := result.Text()
			r.note("The operator's set-up command failed, so files or programs may be missing. The end of its output:\n" +
				strings.ToValidUTF8(output[max(len(output)-setupTailBytes, 0):], ""))
		}
	})
	guest.Forget(guestwire.SetupTool)
	if result.IsError {
		s.log.Warn("the set-up command failed", "output", fmt.Sprintf("%.2000s", result.Text()))
	}
	s.announce("set up", fmt.Sprintf("%.2000s", result.Text()))
	return nil
}

// setupEnv names each key of the metadata SESSION_<KEY>, so none can pass for a variable that steers a program.
func setupEnv(id string, metadata map[string]string) map[string]string {
	env := map[string]string{"ENVWORKER_SESSION": id}
	for key, value := range metadata {
		env["SESSION_"+strings.Map(func(r rune) rune {
			if r >= 'A' && r <= 'Z' || r >= '0' && r <= '9' {
				return r
			}
			return '_'
		}, strings.ToUpper(key))] = value
	}
	return env
}
