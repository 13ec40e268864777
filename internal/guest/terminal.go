//go:build linux

package guest

import (
	"context"
	"errors"

	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/tools/bash"
)

func (g *guest) terminal(ctx context.Context, spec *guestwire.Terminal, stream *guestwire.Stream) error {
	if spec == nil {
		return errors.New("the job describes no terminal")
	}
	terminal, err := g.shells.Terminal(spec.Term, bash.Size(spec.Size), spec.Command...)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { terminal.Close() })()
	go func() {
		defer terminal.Close()
		for {
			keys, typed, err := guestwire.ReadFrame[guestwire.Keys](stream)
			if err != nil {
				return
			}
			// These fail only once the program has gone, which the loop below reports.
			if keys.Resize != nil {
				_ = terminal.Resize(bash.Size(*keys.Resize))
			}
			_, _ = terminal.Write(typed)
		}
	}()
	buffer := make([]byte, 16<<10)
	for {
		n, err := terminal.Read(buffer)
		if err != nil || guestwire.WriteFrame(stream, guestwire.Screen{}, buffer[:n]) != nil {
			code := terminal.Close()
			if ctx.Err() != nil { // the code comes of our own hang-up
				return ctx.Err()
			}
			return guestwire.WriteFrame(stream, guestwire.Screen{ExitCode: &code}, nil)
		}
	}
}
