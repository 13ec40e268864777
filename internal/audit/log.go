package audit

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"
)

// Config says where the log goes.
type Config struct {
	// File is the current file. Older ones are File.1, File.2 and so on. Read needs it.
	File     string
	MaxSize  int64 // at which File is rotated; zero never rotates
	MaxFiles int   // rotated files to keep
	// Stdout copies each line to standard output.
	Stdout bool
}

// Log is an open audit log. It is safe for concurrent use.
type Log struct {
	config Config

	mu        sync.Mutex
	file      *os.File
	opened    fs.FileInfo // of file, to notice that it was moved or deleted
	stdout    *stream
	followers map[*follower]struct{}
	closed    bool
}

// Open opens the log, and makes its file and directory if need be.
func Open(config Config) (*Log, error) {
	if config.File == "" && !config.Stdout {
		return nil, errors.New("the audit log needs a file or standard output")
	}
	l := &Log{config: config, followers: map[*follower]struct{}{}}
	var err error
	if config.File != "" {
		err = l.open()
	}
	if err == nil && config.Stdout {
		l.stdout, err = newStream(os.Stdout)
	}
	if err != nil {
		_ = l.Close()
		return nil, fmt.Errorf("open the audit log: %w", err)
	}
	return l, nil
}

// Record adds an event. When it returns nil the line is written, though not synced. After an error, the next Record
// tries afresh.
func (l *Log) Record(event Event) error {
	line, err := encode(event, time.Now())
	if err == nil {
		err = l.write(event.Session, line)
	}
	if err != nil {
		return fmt.Errorf("write the audit log: %w", err)
	}
	return nil
}

// Close ends the log and every Read that follows it. A second call does nothing.
func (l *Log) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil
	}
	l.closed = true
	for f := range l.followers {
		l.drop(f, errClosed)
	}
	if l.stdout != nil {
		l.stdout.close()
	}
	if l.file == nil {
		return nil
	}
	return l.file.Close()
}

func (l *Log) write(session string, line []byte) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return errClosed
	}
	if l.stdout != nil {
		if err := l.stdout.write(line); err != nil {
			return err
		}
	}
	if l.file != nil {
		if err := l.append(line); err != nil {
			return err
		}
	}
	l.publish(session, line)
	return nil
}

func (l *Log) append(line []byte) error {
	// Lines in a file that has been deleted would be recorded nowhere, so the name is checked each time.
	info, err := os.Stat(l.config.File)
	if err != nil || !os.SameFile(info, l.opened) {
		if err := l.open(); err != nil {
			return err
		}
		info = l.opened
	}
	size := info.Size()
	if l.config.MaxSize > 0 && size > 0 && size+int64(len(line)) > l.config.MaxSize {
		if err := l.rotate(); err != nil {
			return err
		}
		size = 0
	}
	if _, err := l.file.Write(line); err != nil {
		_ = l.file.Truncate(size) // half a line would spoil the next one
		return err
	}
	return nil
}

// open replaces l.file, and leaves it as it is on failure.
func (l *Log) open() error {
	if err := os.MkdirAll(filepath.Dir(l.config.File), 0o700); err != nil {
		return err
	}
	// Rotation would rename a device, and opening a pipe could block.
	if info, err := os.Stat(l.config.File); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file (for standard output, set audit.stdout)", l.config.File)
	}
	file, err := os.OpenFile(l.config.File, os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	info, err := endLine(file)
	if err != nil {
		_ = file.Close()
		return err
	}
	if l.file != nil {
		_ = l.file.Close() // each write to it has been checked
	}
	l.file, l.opened = file, info
	return nil
}

// endLine ends the half line that a crash of the host can leave.
func endLine(file *os.File) (fs.FileInfo, error) {
	info, err := file.Stat()
	if err != nil || info.Size() == 0 {
		return info, err
	}
	last := make([]byte, 1)
	if _, err := file.ReadAt(last, info.Size()-1); err != nil || last[0] == '\n' {
		return info, err
	}
	if _, err := file.WriteString("\n"); err != nil {
		return nil, err
	}
	return file.Stat()
}

// rotate shifts the files up by one, as far as the first gap, so that a rotation that failed halfway and is tried
// again discards nothing more.
func (l *Log) rotate() error {
	for n := min(l.rotated()+1, max(l.config.MaxFiles, 1)); n > 0; n-- {
		if err := os.Rename(l.name(n-1), l.name(n)); err != nil {
			return err
		}
	}
	return l.open()
}

// rotated counts the older files.
func (l *Log) rotated() int {
	for n := 0; ; n++ {
		if _, err := os.Lstat(l.name(n + 1)); err != nil {
			return n
		}
	}
}

func (l *Log) name(age int) string {
	if age == 0 {
		return l.config.File
	}
	return l.config.File + "." + strconv.Itoa(age)
}
