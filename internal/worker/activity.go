package worker

import "time"

const (
	// A sandbox is at work if it uses more CPU time than idleCPU and one part in idleShare of the time that passed.
	idleCPU   = 5 * time.Millisecond
	idleShare = 100
	// leastSpan is the shortest time over which that is judged.
	leastSpan = 150 * time.Millisecond
	// bareProcesses are the guest and one shell.
	bareProcesses = 2
	// bareSpan is how rarely a sandbox with only those is looked at. Work starts there only if a job has outlived its shell.
	bareSpan = 10 * time.Second
)

// activity says whether a sandbox that nobody uses is at work all the same, as on a build or a download.
type activity struct {
	sample  sample // zero after a call, whose own work must not count
	judged  bool   // since the last call
	working bool
	bare    bool      // it is idle, with no more than bareProcesses
	active  time.Time // when it was last used or at work
}

type sample struct {
	at      time.Time
	cpu     time.Duration
	traffic int64
}

// worked reports whether a sandbox did anything to speak of between two samples.
func (s sample) worked(until sample) bool {
	return until.traffic != s.traffic || until.cpu-s.cpu > idleCPU+until.at.Sub(s.at)/idleShare
}

func (s *Session) disturbLocked(now time.Time) {
	s.sample, s.judged, s.bare, s.active = sample{}, false, false, now
}

// observeLocked looks at a sandbox that is awake and unused.
func (s *Session) observeLocked(now time.Time) {
	if span := now.Sub(s.sample.at); span < leastSpan || s.bare && span < bareSpan {
		return
	}
	latest := sample{at: now, cpu: s.box.CPUTime(), traffic: s.box.network.traffic()}
	if !s.sample.at.IsZero() {
		wasIdle := s.judged && !s.working
		if s.judged, s.working = true, s.sample.worked(latest); !s.working && !wasIdle {
			s.bare = s.box.Processes() <= bareProcesses
			s.working = !s.bare && s.box.Runnable() // on a crowded host, a build can get next to no CPU time
		}
		if s.working {
			s.active, s.bare = now, false
		}
		s.recountLocked()
	}
	s.sample = latest
}

// idleLocked reports whether a sandbox that is awake and unused is known to have nothing to do.
func (s *Session) idleLocked(now time.Time) bool {
	if s.observeLocked(now); s.judged {
		return !s.working
	}
	return s.box.Processes() <= bareProcesses
}
