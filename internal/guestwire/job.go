package guestwire

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"unicode/utf8"

	"github.com/envworker/envworker/tools"
)

// Job is work that the guest does on a Stream of its own.
type Job struct {
	Name  string   `json:"name"`
	Path  string   `json:"path,omitempty"`
	Names []string `json:"names,omitempty"`

	Terminal *Terminal `json:"terminal,omitempty"`
}

// The names of jobs.
const (
	PackJob   = "pack"
	UnpackJob = "unpack"
	RemoveJob = "remove"
	SpillJob  = "spill"
)

// Pack writes a tar stream of the named trees in dir, as the sandbox's user can read them.
func (c *Client) Pack(ctx context.Context, w io.Writer, dir string, names ...string) error {
	return c.exchange(ctx, Job{Name: PackJob, Path: dir, Names: names}, nil, w)
}

// Unpack puts the entries of a tar stream in dir, which it makes.
func (c *Client) Unpack(ctx context.Context, r io.Reader, dir string) error {
	return c.exchange(ctx, Job{Name: UnpackJob, Path: dir}, r, io.Discard)
}

// Remove deletes a tree, if it exists.
func (c *Client) Remove(ctx context.Context, path string) error {
	return c.exchange(ctx, Job{Name: RemoveJob, Path: path}, nil, io.Discard)
}

// Spill saves a call's long output in the sandbox, and returns the preview that names the file.
func (c *Client) Spill(ctx context.Context, callID, text string) (string, error) {
	var preview []byte
	err := c.Do(ctx, Job{Name: SpillJob, Path: tools.SpillPath(tools.SpillDir, callID)}, func(s *Stream) (err error) {
		if err = s.send(strings.NewReader(text)); err == nil {
			preview, err = io.ReadAll(io.LimitReader(s, tools.MaxChars*utf8.UTFMax))
		}
		return err
	})
	if err == nil && utf8.RuneCount(preview) > tools.MaxChars {
		err = errors.New("the guest's preview is too long")
	}
	return string(preview), err
}

func (c *Client) exchange(ctx context.Context, job Job, input io.Reader, output io.Writer) error {
	return c.Do(ctx, job, func(s *Stream) error { return s.Exchange(input, output) })
}

// Do starts a job in the guest and calls talk with its Stream, which is closed when talk returns or ctx ends.
func (c *Client) Do(ctx context.Context, job Job, talk func(*Stream) error) error {
	dialled := make(chan net.Conn, 1)
	seq := c.seq.Add(1)
	c.mu.Lock()
	c.jobs[seq] = dialled
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if _, waiting := c.jobs[seq]; !waiting && len(dialled) > 0 {
			_ = (<-dialled).Close()
		}
		delete(c.jobs, seq)
	}()

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.life, func() { cancel(c.Err()) })()
	if err := c.send(Request{Seq: seq, Job: &job}, nil); err != nil {
		return err
	}
	dialling, stop := context.WithTimeoutCause(ctx, Patience, fmt.Errorf("the guest did not start the job within %v", Patience))
	defer stop()
	select {
	case conn := <-dialled:
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		if err := talk(NewStream(conn)); err != nil {
			return cmp.Or(c.Err(), context.Cause(ctx), err) // ctx lags behind c
		}
		return nil
	case <-dialling.Done():
		return context.Cause(dialling)
	}
}

// startJob hands a connection to the Do that waits for it.
func (c *Client) startJob(seq uint64, conn net.Conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	dialled, waiting := c.jobs[seq]
	if waiting {
		delete(c.jobs, seq)
		dialled <- conn
	}
	return waiting
}
