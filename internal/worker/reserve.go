package worker

import (
	"context"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
)

const (
	// fastestWrites is how many bytes a second all sandboxes together are taken to be able to write.
	fastestWrites = 4 << 30
	// maxGrowth is the most that a sandbox may add to its disk while the host's is low, so that it can tidy up.
	maxGrowth = 16 << 20
)

// allocated is the space that a sparse file takes, or 0 if there is no file.
func allocated(path string) int64 {
	var stat unix.Stat_t
	_ = unix.Stat(path, &stat)
	return stat.Blocks * 512
}

func (w *Worker) lowDisk() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.diskLow
}

// watchDisk keeps the host's reserve. Sandboxes' disks are sparse files, and when the disk under one is full, a write
// that succeeded inside is lost. So those that grow are paused before that, and resumed when there is room.
func (w *Worker) watchDisk(ctx context.Context) {
	began := map[*box]footprint{} // each one's when the disk was first seen low
	for pause := time.Duration(0); sleep(ctx, pause); {
		free, pending, written := w.checkDisk()
		settings := w.settings.Load()
		headroom := time.Duration(float64(free-settings.DiskReserve) / fastestWrites * float64(time.Second))
		pause = min(max(headroom, 20*time.Millisecond), 2*time.Second)
		low := w.lowDisk()
		if low == nil {
			clear(began)
			continue
		}
		if len(written) == 0 {
			pause = 100 * time.Millisecond
		}
		for b, now := range written {
			first, seen := began[b]
			if !seen {
				first = now
			} else if free+pending >= settings.DiskReserve {
				first.host = now.host // what it wrote earlier may still arrive
			}
			if began[b] = first; max(now.inside-first.inside, now.host-first.host) > min(maxGrowth, max(free, 0)/int64(4*settings.MaxSessions)) {
				w.pause(b, low)
			}
		}
	}
}

// footprint is the space that a sandbox's files take. Either figure can grow alone: a write reaches the host late, and
// one into space that a program has set aside, as databases do, changes nothing inside.
type footprint struct{ inside, host int64 }

// checkDisk notes whether the host's disk is low. Pending is what sandboxes have written but the kernel has not yet
// passed on, and free allows for it. Written has those that may be writing.
func (w *Worker) checkDisk() (free, pending int64, written map[*box]footprint) {
	writers := map[*box]*Session{}
	w.mu.Lock()
	for b, s := range w.boxes {
		if s != nil && (s.paused || s.awake && (s.users > 0 || s.working || !s.judged || w.diskLow != nil)) {
			writers[b] = s
		}
	}
	w.mu.Unlock()
	written = map[*box]footprint{}
	for b, s := range writers {
		now := footprint{host: allocated(s.diskPath())}
		now.inside, _ = b.Disk()
		written[b], pending = now, pending+max(now.inside-now.host, 0)
	}
	var stat unix.Statfs_t
	_ = unix.Statfs(string(w.dirs), &stat) // a directory that has gone has no space
	free = int64(stat.Bavail)*stat.Bsize - pending

	reserve := w.settings.Load().DiskReserve
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.diskLow == nil && free < reserve:
		w.diskLow = fmt.Errorf("the disk of the worker's host has less free space than its disk_reserve of %s; an operator must free some",
			humanize.IBytes(uint64(reserve)))
		w.log.Error("taking no new session, and pausing the sandboxes that write", "reason", w.diskLow, "state_dir", w.dirs)
		w.changeLocked()
	case w.diskLow != nil && free >= reserve+reserve/8: // the margin keeps it from flapping
		w.diskLow = nil
		w.log.Info("the disk has room again")
		w.changeLocked()
		nudge(w.refill)
		for _, s := range writers {
			if s.paused {
				s.resumeLocked()
			}
		}
	}
	return free, pending, written
}

// resumeLocked undoes pause.
func (s *Session) resumeLocked() {
	// Whoever sets it up or loads its files has the right to change it, and is waiting for those very processes.
	if !s.ready && s.changing != nil && s.box.Thaw() == nil {
		s.paused = false
		s.setAwakeLocked(true)
	}
	s.Prepare()
}

// pause freezes a sandbox even though it is in use, and stops its calls.
func (w *Worker) pause(b *box, why error) {
	w.mu.Lock()
	s := w.boxes[b]
	if s == nil || b.Frozen() {
		w.mu.Unlock()
		return
	}
	// This takes no right to change the sandbox, since a set-up command holds that while it writes.
	err := b.Freeze()
	if err == nil {
		s.paused = true
		s.setAwakeLocked(false)
	}
	w.mu.Unlock()
	if err == nil {
		s.announce("frozen", why.Error())
		s.cancelAll(fmt.Errorf("the sandbox is paused with its files intact, because %w", why), func(r *run) bool { return r.inside })
	}
}
