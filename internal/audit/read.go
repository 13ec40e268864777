package audit

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
)

const (
	// maxBehind is how many lines may wait for a follower. Calls never wait for one.
	maxBehind = 4096
	// MaxLineBytes bounds a line. JSON can take six bytes for one.
	MaxLineBytes = 8 * maxInputBytes
)

var (
	errClosed = errors.New("the worker is stopping")
	errBehind = errors.New("the reader fell too far behind the audit log")
)

type follower struct {
	session string
	lines   chan []byte
	err     error // set before lines is closed
}

// Read gives each the lines of a session, oldest first, with their newlines. An empty session means every line. A
// line is valid only until each returns. If caughtUp is not nil, Read calls it after the lines that were there, and
// then follows the log, with no gap and no repeat, until ctx ends.
func (l *Log) Read(ctx context.Context, session string, each func(line []byte) error, caughtUp func() error) error {
	var f *follower
	if caughtUp != nil {
		f = &follower{session: session, lines: make(chan []byte, maxBehind)}
		defer func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			delete(l.followers, f)
		}()
	}
	files, err := l.snapshot(f)
	for _, file := range files {
		if err == nil {
			err = scan(ctx, io.LimitReader(file, file.size), session, each)
		}
		_ = file.Close()
	}
	if err != nil || f == nil {
		return err
	}
	for err = caughtUp(); err == nil; {
		select {
		case <-ctx.Done():
			if len(f.lines) == 0 { // what was recorded before the end comes first
				return ctx.Err()
			}
		case line, ok := <-f.lines:
			if !ok {
				return f.err
			}
			err = each(line)
		}
	}
	return err
}

type part struct {
	*os.File
	size int64
}

// snapshot opens the files as they are now, oldest first, and sends what comes later to f, if there is one.
func (l *Log) snapshot(f *follower) (parts []part, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil, errClosed
	}
	if f != nil {
		l.followers[f] = struct{}{}
	}
	if l.file == nil {
		return nil, nil
	}
	for age := l.rotated(); age >= 0; age-- {
		file, err := os.Open(l.name(age))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return parts, fmt.Errorf("read the audit log: %w", err)
		}
		info, err := file.Stat()
		if err != nil {
			return append(parts, part{File: file}), fmt.Errorf("read the audit log: %w", err)
		}
		parts = append(parts, part{file, info.Size()})
	}
	return parts, nil
}

func scan(ctx context.Context, r io.Reader, session string, each func([]byte) error) error {
	quoted, _ := json.Marshal(session) // a string always encodes
	mark := append([]byte(`"session":`), quoted...)
	lines := bufio.NewReaderSize(r, MaxLineBytes)
	for ctx.Err() == nil {
		line, err := lines.ReadSlice('\n')
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case errors.Is(err, bufio.ErrBufferFull): // not a line of ours
			continue
		case err != nil:
			return fmt.Errorf("read the audit log: %w", err)
		case session != "" && !bytes.Contains(line, mark):
			continue
		}
		// The mark may be in another session's input, and a crash may have torn the line.
		var entry struct{ Session string }
		if json.Unmarshal(line, &entry) == nil && (session == "" || entry.Session == session) {
			if err := each(line); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}

func (l *Log) publish(session string, line []byte) {
	for f := range l.followers {
		if f.session != "" && f.session != session {
			continue
		}
		select {
		case f.lines <- line:
		default:
			l.drop(f, errBehind)
		}
	}
}

func (l *Log) drop(f *follower, why error) {
	f.err = why
	close(f.lines)
	delete(l.followers, f)
}
