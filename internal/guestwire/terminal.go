package guestwire

// TerminalJob runs a program on a pseudo-terminal. Its Stream carries Keys frames in and Screen frames out, and the
// program is hung up on when the way in ends.
const TerminalJob = "terminal"

// Terminal says what to run.
type Terminal struct {
	Term    string   `json:"term"`
	Size    Size     `json:"size"`
	Command []string `json:"command,omitempty"` // an interactive bash if empty
}

// Size is a terminal's size in characters.
type Size struct {
	Rows    uint16 `json:"rows"`
	Columns uint16 `json:"columns"`
}

// Keys heads a frame whose body is what was typed.
type Keys struct {
	Resize *Size `json:"resize,omitempty"`
}

// Screen heads a frame whose body is what to show. The last has the program's exit code.
type Screen struct {
	ExitCode *int `json:"exit_code,omitempty"`
}
