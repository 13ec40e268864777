//go:build linux

package bash

import "testing"

func TestAnEarlierJobThatIsForkingIsNotLeftStopped(t *testing.T) {
	s := newSession(t)
	for range 10 {
		// Its size makes a fork outlast the search for the next command's processes.
		s.ok(`rm -f ready beat; (printf -v large %100000000s; until [[ -e stop ]]; do (: >beat); done; mv stop ended) &`)
		s.awaitFile("beat")
		s.interrupt(`: >ready; sleep 600`)
		s.ok(`rm -f ended; : >stop`)
		s.awaitFile("ended")
	}
}
