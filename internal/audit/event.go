// Package audit keeps the record of what agents and operators did: one JSON object a line, in rotated files.
package audit

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"time"
	"unicode/utf8"

	"github.com/envworker/envworker/internal/printable"
)

// Version is the "v" of every line. New fields and types do not change it.
const Version = 1

const (
	// maxInputBytes is more than a model writes in one call, so padding cannot push a command out of the log.
	maxInputBytes = 512 << 10
	// maxTextBytes is how much is kept of a result, and of the free text in other events.
	maxTextBytes = 2048
)

// Type says what an Event is about.
type Type string

// The types of event.
const (
	Call         Type = "call"         // a tool is about to run
	Result       Type = "result"       // a call was answered
	Confirmation Type = "confirmation" // Action is "hold", and later "allow" or "deny"
	Network      Type = "network"      // Action is "allow" or "deny"
	Secret       Type = "secret"       // a secret was sent to Target
	Operator     Type = "operator"     // Action is the command
	Lifecycle    Type = "lifecycle"    // Action is what became of the session
)

// Event is one thing that happened. Fields that do not apply stay empty.
type Event struct {
	Type    Type   `json:"type"`
	Session string `json:"session,omitempty"`
	Call    string `json:"call,omitempty"`
	Thread  string `json:"thread,omitempty"`
	Profile string `json:"profile,omitempty"`
	Image   string `json:"image,omitempty"` // its digest, or "host"

	Tool     string          `json:"tool,omitempty"`
	Input    json.RawMessage `json:"input,omitempty"`
	IsError  bool            `json:"is_error,omitempty"`
	Duration time.Duration   `json:"-"`
	Output   string          `json:"output,omitempty"` // the log keeps the start and the size

	Action  string `json:"action,omitempty"`
	Target  string `json:"target,omitempty"`  // a host and port, or a path
	Address string `json:"address,omitempty"` // that was dialled
	Rule    string `json:"rule,omitempty"`    // what decided a Network event
	Secret  string `json:"secret,omitempty"`  // its name, never its value
	User    string `json:"user,omitempty"`    // the operator
	Detail  string `json:"detail,omitempty"`
}

// Entry is an Event as a line of the log holds it.
type Entry struct {
	Version int       `json:"v"`
	Time    time.Time `json:"time"`
	Event
	DurationMS float64 `json:"duration_ms,omitempty"`
	// OutputBytes is the size of the whole result.
	OutputBytes int `json:"output_bytes,omitempty"`
	// These three stand in for an Input that is too long, or is not JSON.
	InputStart  string `json:"input_start,omitempty"`
	InputBytes  int    `json:"input_bytes,omitempty"`
	InputSHA256 string `json:"input_sha256,omitempty"`
}

// encode returns the event's line, with its newline.
func encode(event Event, now time.Time) ([]byte, error) {
	entry := Entry{
		Version: Version, Time: now.UTC().Truncate(time.Microsecond), Event: event,
		DurationMS: float64(event.Duration.Microseconds()) / 1000, OutputBytes: len(event.Output),
	}
	entry.Output = start(event.Output, maxTextBytes)
	for _, text := range []*string{&entry.Tool, &entry.Target, &entry.Detail} {
		if len(*text) > maxTextBytes {
			*text = start(*text, maxTextBytes) + "…"
		}
	}
	if input := event.Input; len(input) > 0 && (len(input) > maxInputBytes || !utf8.Valid(input) || !json.Valid(input)) {
		sum := sha256.Sum256(input)
		entry.Input, entry.InputBytes, entry.InputSHA256 = nil, len(input), hex.EncodeToString(sum[:])
		entry.InputStart = start(string(input[:min(len(input), maxInputBytes+1)]), maxInputBytes)
	}
	line := bytes.NewBuffer(make([]byte, 0, 512))
	encoder := json.NewEncoder(line)
	encoder.SetEscapeHTML(false) // so that grep finds && and > in commands
	err := encoder.Encode(&entry)
	return printable.JSON(line.Bytes()), err
}

// start returns at most limit bytes of text, and does not split a character.
func start(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	end := limit
	for end > limit-utf8.UTFMax && !utf8.RuneStart(text[end]) {
		end--
	}
	return text[:end]
}
