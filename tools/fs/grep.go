package fs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/tools"
)

const (
	batchFiles = 32
	// Searchers may be this many batches ahead of the output, each with this many pieces of output waiting. With
	// flushBytes, they bound a search's memory at 8 MiB.
	maxBatchesAhead = 64
	maxPiecesAhead  = 4
)

func (t Tools) grep(ctx context.Context, call tools.Call) (tools.Result, error) {
	text, root, err := t.decodeSearch(call)
	if err != nil {
		return tools.Result{}, err
	}
	e, err := compile(text)
	if err != nil {
		return tools.Result{}, err
	}
	info, err := os.Stat(root)
	if err != nil {
		return tools.Result{}, explain(root, err)
	}
	g := grepper{expression: e, spill: tools.SpillPath(t.SpillDir, call.ID)}
	out := tools.NewOutput(g.spill)
	if info.IsDir() {
		g.searchTree(ctx, root, out)
	} else if err = g.searchFile(ctx, root, out); err != nil {
		err = explain(root, err)
	}
	lines := strings.TrimSuffix(out.Text(), "\n")
	if ctx.Err() != nil {
		return tools.Errorf("%s\n[grep stopped early: %v]", lines, context.Cause(ctx)), nil //nolint:nilerr // the matches so far go with the cause
	}
	if lines == "" {
		lines = noMatches
		if n := g.passedOver.Load(); n > 0 {
			lines += fmt.Sprintf(" (passed over %s; give one as path to search it)", count(n, "git-ignored or binary path"))
		}
		if escape := gnuEscape(text); escape != "" {
			lines += fmt.Sprintf("\n[The syntax is RE2, where %s is a plain %s. Use | for a choice, and \\b for the edge of a word]", escape, escape[1:])
		}
	}
	return tools.Text(lines).WithNotes(g.failed.notes()...), err
}

type grepper struct {
	*expression
	spill      string // where this search's own output goes, which would feed it for ever
	failed     unreadable
	passedOver atomic.Int64

	// Each batch goes to both queues, in the order of the walk.
	toSearch, toPrint chan *batch
}

// A batch is some neighbouring files of one directory.
type batch struct {
	dir    string
	files  []string
	output chan []byte // closed by the searcher that takes the batch
}

// searchFile searches a file that was named, and so is not passed over.
func (g *grepper) searchFile(ctx context.Context, path string, out *tools.Output) error {
	file, _, err := openRegular(path, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	s := newSearcher(g.expression)
	defer s.close()
	s.emit = func(piece []byte) { _, _ = out.Write(piece) } // it never fails
	defer s.flush()
	start, rest, err := sniff(descriptor(file.Fd()), s.buf)
	if err != nil {
		return err
	}
	return s.search(ctx, path, start, rest)
}

// searchTree searches files in parallel, and writes their matches in the order of their names.
func (g *grepper) searchTree(ctx context.Context, root string, out *tools.Output) {
	g.toSearch, g.toPrint = make(chan *batch, maxBatchesAhead), make(chan *batch, maxBatchesAhead)
	var running sync.WaitGroup
	running.Go(func() {
		g.walk(ctx, root, ignoresAbove(root, &g.failed), make([]byte, direntBytes))
		close(g.toSearch)
		close(g.toPrint)
	})
	for range workers() {
		running.Go(func() {
			var s *searcher
			for b := range g.toSearch {
				if s == nil {
					s = newSearcher(g.expression)
				}
				g.searchBatch(ctx, s, b)
			}
			if s != nil {
				s.close()
			}
		})
	}
	for b := range g.toPrint {
		for piece := range b.output {
			_, _ = out.Write(piece) // it never fails
		}
	}
	running.Wait()
}

func (g *grepper) walk(ctx context.Context, dir string, ig ignores, buf []byte) {
	if ctx.Err() != nil {
		return
	}
	fd, err := openDir(dir)
	var entries []entry
	if err == nil {
		entries, err = readDir(fd, buf)
		unix.Close(fd)
	}
	if err != nil {
		g.failed.add(dir, err)
	}
	slices.SortFunc(entries, func(a, b entry) int { return strings.Compare(a.name, b.name) })
	has := func(name string) bool {
		return slices.ContainsFunc(entries, func(e entry) bool { return e.name == name })
	}
	ig = ig.load(dir, has(gitDir), has(ignoreFile), &g.failed)
	var files []string
	send := func() {
		if len(files) > 0 {
			b := &batch{dir: dir, files: files, output: make(chan []byte, maxPiecesAhead)}
			g.toPrint <- b
			g.toSearch <- b
			files = nil
		}
	}
	for _, e := range entries {
		switch isDir := e.kind == unix.DT_DIR; {
		case !isDir && e.kind != unix.DT_REG, e.name == gitDir:
		case dir == "/" && (e.name == "proc" || e.name == "sys"): // views of the kernel, some of them endless
		case ig.excludes(e.name, isDir):
			g.passedOver.Add(1)
		case isDir:
			send()
			g.walk(ctx, join(dir, e.name), ig.enter(e.name), buf)
		default:
			if files = append(files, e.name); len(files) == batchFiles {
				send()
			}
		}
	}
	send()
}

func (g *grepper) searchBatch(ctx context.Context, s *searcher, b *batch) {
	defer close(b.output)
	s.emit = func(piece []byte) { b.output <- piece }
	defer s.flush()
	dir, err := openDir(b.dir)
	if err != nil {
		g.failed.add(b.dir, err)
		return
	}
	defer unix.Close(dir)
	for _, name := range b.files {
		path := join(b.dir, name)
		if path == g.spill || ctx.Err() != nil {
			continue
		}
		if err := g.searchEntry(ctx, s, dir, name, path); err != nil && !errors.Is(err, context.Cause(ctx)) {
			g.failed.add(path, err)
		}
	}
}

func (g *grepper) searchEntry(ctx context.Context, s *searcher, dir int, name, path string) error {
	fd, err := openAt(dir, name, unix.O_NOFOLLOW)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	start, rest, err := sniff(descriptor(fd), s.buf)
	if err != nil {
		return err
	}
	if isBinary(start) {
		g.passedOver.Add(1)
		return nil
	}
	return s.search(ctx, path, start, rest)
}
