package audit

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/envworker/envworker/internal/printable"
	"github.com/envworker/envworker/internal/strictjson"
)

// Readable returns the entry for a person at a terminal: one line that starts with the time, and below it any input,
// output or long detail. Those lines are indented, so what an agent wrote cannot pass for an entry.
func (e Entry) Readable(withSession bool) string {
	words := []string{e.Time.Local().Format(time.DateTime)}
	if withSession {
		words = append(words, cmp.Or(e.Session, "-"))
	}
	words = append(words, string(e.Type), e.Tool, e.Action, e.Secret, e.Target)
	for _, field := range [][2]string{{"call", e.Call}, {"thread", e.Thread}, {"rule", e.Rule}, {"user", e.User}} {
		if field[1] != "" {
			words = append(words, field[0]+"="+field[1])
		}
	}
	if e.IsError {
		words = append(words, "FAILED")
	}
	if e.DurationMS > 0 {
		words = append(words, "took="+time.Duration(e.DurationMS*float64(time.Millisecond)).Round(100*time.Microsecond).String())
	}
	var out strings.Builder
	out.WriteString(printable.Line(strings.Join(slices.DeleteFunc(words, func(word string) bool { return word == "" }), " ")) + "\n")
	indent := func(mark, text string, whole int) {
		for line := range strings.Lines(printable.Text(text)) {
			out.WriteString("  " + mark + " " + strings.TrimSuffix(line, "\n") + "\n")
		}
		if whole > len(text) {
			fmt.Fprintf(&out, "  … %d bytes in all\n", whole)
		}
	}
	indent(">", e.readableInput(), e.InputBytes)
	indent("<", e.Output, e.OutputBytes)
	indent("|", e.Detail, 0)
	return out.String()
}

// readableInput gives a command as it was typed, and any other input as JSON.
func (e Entry) readableInput() string {
	type bashInput struct {
		Command string `json:"command"`
		Restart bool   `json:"restart"`
	}
	if e.Tool == "bash" {
		if bash, err := strictjson.Decode[bashInput](e.Input); err == nil && bash.Command != "" && !bash.Restart {
			return bash.Command
		}
	}
	return string(e.Input) + e.InputStart
}
