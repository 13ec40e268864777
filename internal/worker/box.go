package worker

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/sandbox"
	"github.com/envworker/envworker/tools"
)

const startTries = 3

// box is a sandbox with the worker's ends of its connections.
type box struct {
	*sandbox.Sandbox
	guest    *guestwire.Client
	network  *network
	oomKills atomic.Int64 // that the agent has been told of

	// These are set for one that this process started.
	profile *profile
	image   string
	disk    string // where its disk file was then
}

// persist tries a start again that the death of containerd or a shim has cut short. No call has run by then.
func persist(start func() (*box, error)) (*box, error) {
	for try := 1; ; try++ {
		if b, err := start(); !sandbox.Interrupted(err) || try == startTries {
			return b, err
		}
	}
}

// startBox returns a sandbox whose guest has connected. The caller has read-locked w.starting.
func (w *Worker) startBox(ctx context.Context, p *profile, image *sandbox.Image, disk string, mounts map[string]string) (*box, error) {
	spec := p.Spec
	spec.Image, spec.DiskFile, spec.Env = image, disk, slices.Concat(w.networkEnv(p), spec.Env)
	spec.Mounts = map[string]string{}
	maps.Copy(spec.Mounts, p.Spec.Mounts)
	maps.Copy(spec.Mounts, mounts)
	created, err := w.runtime.Create(ctx, spec)
	if err != nil {
		return nil, err
	}
	b, err := w.connect(created, p)
	if err != nil {
		return nil, errors.Join(err, created.Destroy(ctx))
	}
	b.profile, b.image, b.disk = p, image.ID, disk
	if err = b.Start(ctx); err == nil {
		err = b.awaitGuest(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, w.destroy(b))
	}
	return b, nil
}

// connect listens for a sandbox's guest. The profile is nil if the config no longer has it.
func (w *Worker) connect(s *sandbox.Sandbox, p *profile) (b *box, err error) {
	b = &box{Sandbox: s}
	b.oomKills.Store(s.OOMKills())
	if b.network, err = w.newNetwork(b, p); err != nil {
		return nil, err
	}
	if b.guest, err = guestwire.Listen(filepath.Join(s.SharedDir(), guestwire.SocketName), s.PID, b.network.serve); err != nil {
		b.network.close()
		return nil, err
	}
	context.AfterFunc(b.guest.Context(), b.network.close)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.boxes[b] = nil
	return b, nil
}

// awaitGuest returns once the guest has dialled. Unless ctx ends first, a guest that does not is given up.
func (b *box) awaitGuest(ctx context.Context) error {
	const look = 100 * time.Millisecond
	for waited := time.Duration(0); !b.connected(); waited += look {
		select {
		case <-b.guest.Connected():
		case <-b.guest.Context().Done():
			return b.guest.Err()
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(look):
			if !b.Alive() || waited >= guestwire.Patience {
				b.guest.Close()
				return fmt.Errorf("%w before its guest had connected", guestwire.ErrGone)
			}
		}
	}
	return b.guest.Err()
}

func (b *box) connected() bool {
	select {
	case <-b.guest.Connected():
		return true
	default:
		return false
	}
}

// destroy removes all of a sandbox but its disk file.
func (w *Worker) destroy(b *box) error {
	b.guest.Close()
	err := b.Destroy(w.life)
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.boxes, b)
	return err
}

// limitNotes says which limits the sandbox has met. The kernel's own figures are read, so no workload can hide them.
func (b *box) limitNotes(result tools.Result) (notes []string) {
	if kills := b.OOMKills(); kills > b.oomKills.Load() {
		if fresh := kills - b.oomKills.Swap(kills); fresh > 0 {
			notes = append(notes, fmt.Sprintf("The sandbox ran out of memory (its limit is %s), and %d of its processes had to be killed. "+
				"Work on less data at a time, or run fewer jobs at once.", humanize.IBytes(uint64(b.Memory)), fresh))
		}
	}
	if !result.IsError {
		return notes
	}
	if _, full := b.Disk(); full {
		notes = append(notes, "The sandbox's disk is full. Delete files to make room; "+tools.SpillDir+" counts too.")
	}
	if b.Tasks() >= b.PIDs || strings.Contains(result.Text(), "fork: retry: ") {
		notes = append(notes, fmt.Sprintf("The sandbox has met its limit of %d processes and threads. "+
			"End some, or call bash with restart to end the shell's jobs.", b.PIDs))
	}
	return notes
}
