package guestwire

import (
	"bufio"
	"context"
	"errors"
	"io"
	"strings"

	"github.com/envworker/envworker/internal/archive"
)

// SurveyJob lists a tree. Its output has a digest, a space, a path and a zero byte for each file.
const SurveyJob = "survey"

const maxSurveyBytes = 32 << 20

// Survey is archive.Surveyor's, run inside. The caller must check the paths.
func (c *Client) Survey(ctx context.Context, dir string) (digests map[string]string, err error) {
	err = c.Do(ctx, Job{Name: SurveyJob, Path: dir}, func(s *Stream) (err error) {
		digests, err = readSurvey(s)
		return err
	})
	return digests, err
}

// WriteSurvey writes the output of a SurveyJob.
func WriteSurvey(w io.Writer, digests map[string]string) error {
	out := bufio.NewWriterSize(w, streamBufferBytes)
	for path, digest := range digests {
		_, _ = out.WriteString(digest + " " + path + "\x00") // Flush reports a failure
	}
	return out.Flush()
}

func readSurvey(r io.Reader) (map[string]string, error) {
	var text strings.Builder
	if _, err := io.Copy(&text, io.LimitReader(r, maxSurveyBytes+1)); err != nil {
		return nil, err
	}
	count := strings.Count(text.String(), "\x00")
	if text.Len() > maxSurveyBytes || count > archive.MaxSurveyFiles {
		return nil, errors.New("the guest's list of files is too long")
	}
	digests := make(map[string]string, count)
	for rest := text.String(); rest != ""; {
		entry, after, whole := strings.Cut(rest, "\x00")
		digest, path, _ := strings.Cut(entry, " ")
		if !whole || digest == "" || path == "" {
			return nil, errors.New("the guest's list of files is malformed")
		}
		digests[path], rest = digest, after
	}
	return digests, nil
}
