package mcpbridge

import (
	"bytes"
	"io"

	"github.com/envworker/envworker/tools"
)

// keptOfLine is enough for a line of a log, or a server's ping.
const keptOfLine = 16 << 10

// lineWatcher passes a stream through, and shows onLine the start of each line, however long the line is.
type lineWatcher struct {
	io.ReadCloser
	onLine func(start []byte)
	// bounded makes a line over the limit of a message an error.
	bounded bool

	start  []byte
	length int
}

func (w *lineWatcher) Read(p []byte) (int, error) {
	n, err := w.ReadCloser.Read(p)
	if err != nil && n == 0 && w.length > 0 && len(p) > 0 {
		p[0], n, err = '\n', 1, nil // ends the last line; the next read fails again
	}
	for piece := range bytes.Lines(p[:n]) {
		if w.length += len(piece); w.bounded && w.length > tools.MaxMessageBytes {
			return 0, errTooLarge
		}
		w.start = append(w.start, piece[:min(len(piece), keptOfLine-len(w.start))]...)
		if piece[len(piece)-1] == '\n' {
			if line := bytes.TrimSpace(w.start); len(line) > 0 {
				w.onLine(line)
			}
			w.start, w.length = w.start[:0], 0
		}
	}
	return n, err
}
