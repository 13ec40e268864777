//go:build linux

package guest

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"

	"github.com/envworker/envworker/internal/archive"
	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/internal/transfer"
	"github.com/envworker/envworker/tools"
)

// work does a job on a stream of its own, whose end says how it went.
func (g *guest) work(ctx context.Context, seq uint64, job guestwire.Job) {
	conn, err := g.dial(guestwire.Hello{Kind: guestwire.Work, Seq: seq})
	if err != nil {
		return // the worker has gone, or gives up waiting
	}
	defer g.tidy.Reset(quietAfter)
	stream := guestwire.NewStream(conn)
	defer stream.Close()
	_ = stream.End(g.do(ctx, job, stream)) // there is nobody else to tell
}

func (g *guest) do(ctx context.Context, job guestwire.Job, stream *guestwire.Stream) error {
	switch job.Name {
	case guestwire.PackJob:
		buffered := bufio.NewWriterSize(stream, 128<<10)
		if err := archive.Pack(ctx, buffered, job.Path, job.Names...); err != nil {
			return err
		}
		return buffered.Flush()
	case guestwire.UnpackJob:
		if err := archive.Unpack(ctx, stream, job.Path); err != nil {
			return err
		}
		_, err := io.Copy(io.Discard, stream) // an archive may end in padding, or its source in an error
		return err
	case guestwire.StatJob:
		info, err := transfer.Local{}.Stat(ctx, job.Path)
		if err != nil {
			return err
		}
		return guestwire.WriteFrame(stream, info, nil)
	case guestwire.TerminalJob:
		return g.terminal(ctx, job.Terminal, stream)
	case guestwire.SnapshotJob:
		return snapshot(ctx, stream)
	case guestwire.RestoreJob:
		return restore(ctx, stream)
	case guestwire.RemoveJob:
		return os.RemoveAll(job.Path)
	case guestwire.SurveyJob:
		digests, err := g.surveyor.Survey(ctx, job.Path)
		if err != nil {
			return err
		}
		return guestwire.WriteSurvey(stream, digests)
	case guestwire.SpillJob:
		output := tools.NewOutput(job.Path)
		_, err := io.Copy(output, stream)
		if preview := output.Text(); err == nil {
			_, err = io.WriteString(stream, preview)
		}
		return err
	}
	return fmt.Errorf("this sandbox was started by an older envworker, and cannot do the job %q", job.Name)
}
