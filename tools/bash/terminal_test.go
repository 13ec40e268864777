//go:build linux

package bash

import (
	"io"
	"strings"
	"testing"
)

func TestTerminal(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	s.ok("true") // makes the workspace
	terminal, err := s.Terminal("vt100", Size{Rows: 10, Columns: 200})
	if err != nil {
		t.Fatal(err)
	}
	defer terminal.Close()
	screen := make(chan []byte)
	go func() {
		shown, _ := io.ReadAll(terminal)
		screen <- shown
	}()
	_, _ = io.WriteString(terminal, "stty size; sh -c 'touch ready; exec sleep 600'\n")
	s.awaitFile("ready")
	if err := terminal.Resize(Size{Rows: 33, Columns: 144}); err != nil {
		t.Fatal(err)
	}
	_, _ = io.WriteString(terminal, "\x03")
	// The job keeps the terminal open after the shell has gone.
	_, _ = io.WriteString(terminal, `stty size; echo "$TERM in ${PWD##*/}"; sleep 600 & echo $! >job; exit 9`+"\n")
	shown := string(<-screen)
	s.ok(`kill $(<job)`)
	for _, text := range []string{"10 200", "33 144", "vt100 in workspace"} {
		if !strings.Contains(shown, text) {
			t.Errorf("no %q in %q", text, shown)
		}
	}
	if code := terminal.Close(); code != 9 {
		t.Errorf("exit code %d", code)
	}
}

func TestClosingATerminalHangsUp(t *testing.T) {
	t.Parallel()
	for command, code := range map[string]int{"": 129, "trap '' HUP;": 137} {
		s := newSession(t)
		s.ok("true")
		terminal, err := s.Terminal("dumb", Size{}, "sh", "-c", command+"touch ready; exec sleep 600")
		if err != nil {
			t.Fatal(err)
		}
		s.awaitFile("ready")
		if got := terminal.Close(); got != code {
			t.Errorf("%q: exit code %d, want %d", command, got, code)
		}
	}
}
