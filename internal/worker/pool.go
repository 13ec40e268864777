package worker

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/envworker/envworker/sandbox"
	"github.com/envworker/envworker/tools"
)

const (
	// refillDelay lets the first call of the session that took a warm sandbox have the CPU.
	refillDelay = 25 * time.Millisecond
	refillRetry = 30 * time.Second
)

// profile is a Profile as of one config.
type profile struct {
	Profile
	name      string
	preparing chan struct{} // held while the image is
	image     atomic.Pointer[sandbox.Image]
	bundle    bundleFile
	failed    time.Time // when the pool last could not start one; the pool's alone
}

// prepare returns the profile's image, which is pulled the first time. The caller has read-locked w.starting.
func (w *Worker) prepare(ctx context.Context, p *profile, pull sandbox.PullOptions) (*sandbox.Image, error) {
	select {
	case p.preparing <- struct{}{}:
		defer func() { <-p.preparing }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if p.image.Load() == nil {
		image, err := w.runtime.Image(ctx, p.Image, pull)
		if err != nil {
			return nil, err
		}
		p.image.Store(image)
	}
	return p.image.Load(), nil
}

// imageID is empty until the image has been prepared.
func (p *profile) imageID() string {
	if image := p.image.Load(); image != nil {
		return image.ID
	}
	return ""
}

// startWarm returns a sandbox that has answered one call. The caller has read-locked w.starting.
func (w *Worker) startWarm(ctx context.Context, p *profile, pull sandbox.PullOptions) (*box, error) {
	image, err := w.prepare(ctx, p, pull)
	if err != nil {
		return nil, err
	}
	disk := filepath.Join(w.dirs.warm(), rand.Text()+".img")
	b, err := w.startBox(ctx, p, image, disk, nil)
	if err != nil {
		return nil, errors.Join(err, sandbox.RemoveDisk(ctx, disk))
	}
	trial := tools.Call{ID: "envworker.trial", Name: "bash", Input: []byte(`{"command": ":", "timeout_ms": 60000}`)}
	result, err := b.guest.Call(ctx, trial)
	if err == nil && result.IsError {
		err = fmt.Errorf("bash does not work in the image %s: %.1000q", p.Image, result.Text())
	}
	if err != nil {
		return nil, errors.Join(err, w.discard(b))
	}
	b.guest.Forget(trial.ID)
	context.AfterFunc(b.guest.Context(), func() { nudge(w.refill) })
	return b, nil
}

func (w *Worker) addWarm(ctx context.Context, p *profile) error {
	w.starting.RLock()
	defer w.starting.RUnlock()
	b, err := persist(func() (*box, error) { return w.startWarm(ctx, p, w.settings.Load().Pull) })
	if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.warm = append(w.warm, b)
	return nil
}

// takeWarm returns nil if the pool has none.
func (w *Worker) takeWarm(p *profile) *box {
	w.mu.Lock()
	defer w.mu.Unlock()
	i := slices.IndexFunc(w.warm, func(b *box) bool { return b.profile == p && b.guest.Err() == nil })
	if i < 0 {
		return nil
	}
	b := w.warm[i]
	w.warm = slices.Delete(w.warm, i, i+1)
	nudge(w.refill)
	return b
}

// discard removes a sandbox that no session has had.
func (w *Worker) discard(b *box) error {
	return errors.Join(w.destroy(b), sandbox.RemoveDisk(w.life, b.disk))
}

// dropWarm discards the warm sandboxes that are unwanted, given how many of the same profile come before and stay.
func (w *Worker) dropWarm(unwanted func(b *box, kept int) bool) map[*profile]int {
	var dropping sync.WaitGroup
	defer dropping.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	kept := map[*profile]int{}
	w.warm = slices.DeleteFunc(w.warm, func(b *box) bool {
		if !unwanted(b, kept[b.profile]) {
			kept[b.profile]++
			return false
		}
		dropping.Go(func() {
			if err := w.discard(b); err != nil {
				w.log.Error("cannot remove a warm sandbox", "error", err)
			}
		})
		return true
	})
	return kept
}

// keepWarm brings each profile's pool to its size, one sandbox at a time. A profile without a pool is still tried once,
// which pulls its image and shows a fault early.
func (w *Worker) keepWarm(ctx context.Context) {
	for ctx.Err() == nil {
		profiles := w.settings.Load().profiles
		kept := w.dropWarm(func(b *box, kept int) bool {
			return w.settings.Load().profiles[b.profile.name] != b.profile || b.guest.Err() != nil || kept >= b.profile.Warm
		})
		var next *profile
		for _, p := range profiles {
			if (kept[p] < p.Warm || p.image.Load() == nil) && time.Since(p.failed) >= refillRetry && (next == nil || kept[p] < kept[next]) {
				next = p
			}
		}
		w.mu.Lock()
		paused := w.draining || w.diskLow != nil
		w.mu.Unlock()
		if next == nil || paused {
			select {
			case <-w.refill:
				sleep(ctx, refillDelay)
			case <-time.After(refillRetry):
			case <-ctx.Done():
			}
		} else if err := w.addWarm(ctx, next); err != nil && ctx.Err() == nil {
			next.failed = time.Now()
			w.log.Error("cannot start a warm sandbox", "profile", next.name, "error", err)
		}
	}
}

// sleep reports whether ctx is still live after d.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
