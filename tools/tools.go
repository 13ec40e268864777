// Package tools holds what every tool shares: calls, results, and the writer that spills long output to a file.
package tools

import (
	"encoding/json"
	"fmt"
	"strings"
	"unicode/utf8"
)

const (
	// Workspace is the working directory in a sandbox, where relative paths start.
	Workspace = "/workspace"
	// MaxMessageBytes bounds a call's input and a result, as JSON, on every wire.
	MaxMessageBytes = 32 << 20
	// NoOutput stands for blank text, which model APIs refuse.
	NoOutput = "(no output)"

	maxIDLength = 128
)

// Call asks for one run of a tool.
type Call struct {
	// ID is unique in its session. A second call with the same ID never runs.
	ID string `json:"id"`
	// Thread names the agent that calls, and so its shell. Empty is the session's main agent.
	Thread string          `json:"thread,omitempty"`
	Name   string          `json:"name"`
	Input  json.RawMessage `json:"input,omitempty"`
}

// Result is the answer to a Call. A tool that fails gives a Result with IsError, not a Go error.
type Result struct {
	Content []Block `json:"content"`
	IsError bool    `json:"is_error"`
}

// Block is a content block of the Messages API: "text", "image" or "document".
type Block struct {
	Type   string  `json:"type"`
	Text   string  `json:"text,omitempty"`
	Source *Source `json:"source,omitempty"`
}

// Source holds the bytes of an image or a document. Type is always "base64", which is how Data is sent.
type Source struct {
	Type      string `json:"type"`
	MediaType string `json:"media_type"`
	Data      []byte `json:"data"`
}

// Definition declares a tool, in the form that the Messages API takes.
type Definition struct {
	Name        string          `json:"name"`
	Description string          `json:"description"`
	InputSchema json.RawMessage `json:"input_schema"`
}

// TextBlock returns text as a block that model APIs accept: valid UTF-8, and never blank.
func TextBlock(text string) Block {
	if strings.TrimSpace(text) == "" {
		text = NoOutput
	}
	if !utf8.ValidString(text) || strings.IndexByte(text, 0) >= 0 {
		// Map replaces each invalid byte by itself, so the number of characters stays the same.
		text = strings.Map(func(r rune) rune {
			if r == 0 {
				return utf8.RuneError
			}
			return r
		}, text)
	}
	return Block{Type: "text", Text: text}
}

// MediaBlock returns an image block for an image type, and a document block for any other.
func MediaBlock(mediaType string, data []byte) Block {
	kind := "document"
	if strings.HasPrefix(mediaType, "image/") {
		kind = "image"
	}
	return Block{Type: kind, Source: &Source{Type: "base64", MediaType: mediaType, Data: data}}
}

// Text returns a successful result.
func Text(text string) Result {
	return Result{Content: []Block{TextBlock(text)}}
}

// Errorf returns an error result. Its text should tell the model what to do next.
func Errorf(format string, args ...any) Result {
	return Result{Content: []Block{TextBlock(fmt.Sprintf(format, args...))}, IsError: true}
}

// Text joins the text blocks with newlines.
func (r Result) Text() string {
	var texts []string
	for _, block := range r.Content {
		if block.Type == "text" {
			texts = append(texts, block.Text)
		}
	}
	return strings.Join(texts, "\n")
}

// WithNotes puts remarks from the worker first, each on a line in brackets, so that the result still ends as it did.
func (r Result) WithNotes(notes ...string) Result {
	if len(notes) == 0 {
		return r
	}
	text, rest := "["+strings.Join(notes, "]\n[")+"]", r.Content
	if len(rest) > 0 && rest[0].Type == "text" {
		text, rest = text+"\n"+rest[0].Text, rest[1:]
	}
	r.Content = append([]Block{TextBlock(text)}, rest...)
	return r
}

// CheckID refuses an ID that would be unsafe as a file name. The error starts with what, such as "call ID".
func CheckID(what, id string) error {
	foreign := func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '_' && r != '-'
	}
	if id == "" || len(id) > maxIDLength || strings.ContainsFunc(id, foreign) {
		return fmt.Errorf("%s %.140q is not valid: use 1 to %d letters, digits, _ and -", what, id, maxIDLength)
	}
	return nil
}
