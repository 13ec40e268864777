package fs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/tools"
)

const (
	maxGlobResults  = 200
	maxAlternatives = 1024
	noMatches       = "no matches"
)

type searchInput struct {
	Pattern string `json:"pattern"`
	Path    string `json:"path"`
}

// decodeSearch returns the pattern and the absolute path of a glob or a grep.
func (t Tools) decodeSearch(call tools.Call) (text, root string, err error) {
	in, err := tools.Decode[searchInput](call.Input, "pattern")
	if err != nil {
		return "", "", err
	}
	if in.Pattern == "" {
		return "", "", errors.New("invalid input: pattern is empty")
	}
	root, err = t.resolve("path", cmp.Or(in.Path, "."))
	return in.Pattern, root, err
}

func (t Tools) glob(ctx context.Context, call tools.Call) (tools.Result, error) {
	text, root, err := t.decodeSearch(call)
	if err != nil {
		return tools.Result{}, err
	}
	if text, err = (Tools{Dir: "."}).resolve("pattern", text); err != nil {
		return tools.Result{}, err
	}
	if text[0] == '/' {
		root = "/"
	}
	if info, err := os.Stat(root); err != nil {
		return tools.Result{}, explain(root, err)
	} else if !info.IsDir() {
		return tools.Result{}, fmt.Errorf("%s is not a directory; path is where to search, and pattern names the files", root)
	}
	g := globber{dirsOnly: strings.HasSuffix(text, "/"), idle: make(chan []byte, workers())}
	root, cursors, err := parseGlob(root, text)
	if err != nil {
		return tools.Result{}, fmt.Errorf("invalid pattern: %w", err)
	}
	for range cap(g.idle) {
		g.idle <- make([]byte, direntBytes)
	}
	g.spawn(ctx, root, cursors, <-g.idle)
	g.running.Wait()
	if err := context.Cause(ctx); err != nil {
		return tools.Result{}, err
	}
	out := tools.NewOutput(tools.SpillPath(t.SpillDir, call.ID))
	for _, f := range g.newest {
		fmt.Fprintln(out, f.path)
	}
	if more := g.total - len(g.newest); more > 0 {
		fmt.Fprintf(out, "[%d more (of %d); narrow the pattern or the path]\n", more, g.total)
	}
	return tools.Text(cmp.Or(strings.TrimSuffix(out.Text(), "\n"), noMatches)).WithNotes(g.failed.notes()...), nil
}

// A cursor is a pattern part of the way through a walk.
type cursor struct {
	pattern pattern
	at      progress
}

// parseGlob moves the plain directories that start text onto root, and gives a cursor for each way to read its braces.
func parseGlob(root, text string) (start string, cursors []cursor, err error) {
	for {
		dir, rest, _ := strings.Cut(text, "/")
		if rest == "" || strings.ContainsAny(dir, wildcards+"{") {
			break
		}
		if text = rest; dir != "" && dir != "." {
			root = join(root, dir)
		}
	}
	for texts := []string{text}; len(texts) > 0; texts = texts[1:] {
		if len(texts)+len(cursors) > maxAlternatives {
			return "", nil, fmt.Errorf("its braces give more than %d alternatives", maxAlternatives)
		}
		if expanded := expandBraces(texts[0]); expanded != nil {
			texts = append(texts, expanded...)
			continue
		}
		p, err := newPattern(strings.ReplaceAll("/"+texts[0], "/./", "/"))
		if err != nil {
			return "", nil, err
		}
		if strings.HasPrefix(texts[0], "/") || slices.ContainsFunc(p, func(s segment) bool { return s.text == ".." }) {
			return "", nil, errors.New("it can have .. or a leading / only before its first wildcard or brace; use path instead")
		}
		for i := range p {
			p[i].orLiteral = true
		}
		if len(p) > 0 {
			cursors = append(cursors, cursor{p, p.start()})
		}
	}
	return root, cursors, nil
}

// expandBraces expands the first pair of braces to close, or returns nil. A pair with no comma is text in bash
// and a choice of one in ripgrep, so it gives both if it holds a plain name.
func expandBraces(text string) []string {
	var open [][]int // for each open brace, its offset and those of its commas
	for i := 0; i < len(text); i++ {
		switch last := len(open) - 1; {
		case text[i] == '\\':
			i++
		case text[i] == '{':
			open = append(open, []int{i})
		case text[i] == ',' && last >= 0:
			open[last] = append(open[last], i)
		case text[i] == '}' && last >= 0 && len(open[last]) == 1:
			before, inside, after := text[:open[last][0]], text[open[last][0]+1:i], text[i+1:]
			if inside != "" && !strings.ContainsAny(inside, "{}[]./") {
				return []string{before + `\{` + inside + `\}` + after, before + inside + after}
			}
			open = open[:last]
		case text[i] == '}' && last >= 0:
			marks := append(open[last], i) //nolint:gocritic // open is not used again
			var texts []string
			for j, mark := range marks[1:] {
				texts = append(texts, text[:marks[0]]+text[marks[j]+1:mark]+text[i+1:])
			}
			return texts
		}
	}
	return nil
}

type found struct {
	path     string
	modified int64
}

type globber struct {
	dirsOnly bool
	idle     chan []byte // the buffer of each worker that has nothing to do
	running  sync.WaitGroup
	failed   unreadable

	mu     sync.Mutex // guards the rest
	newest []found    // in order
	total  int
}

func (g *globber) spawn(ctx context.Context, dir string, cursors []cursor, buf []byte) {
	g.running.Go(func() {
		g.walk(ctx, dir, cursors, buf)
		g.idle <- buf
	})
}

func (g *globber) walk(ctx context.Context, dir string, cursors []cursor, buf []byte) {
	if ctx.Err() != nil {
		return
	}
	fd, err := openDir(dir)
	if err != nil {
		if !errors.Is(err, unix.ENOTDIR) && !errors.Is(err, unix.ELOOP) { // a link that leads to no directory
			g.failed.add(dir, err)
		}
		return
	}
	defer unix.Close(fd)
	entries, err := readDir(fd, buf)
	if err != nil {
		g.failed.add(dir, err)
	}
	for _, e := range entries {
		matched, inside := advance(cursors, e)
		if inside != nil {
			select {
			case spare := <-g.idle:
				g.spawn(ctx, join(dir, e.name), inside, spare)
			default:
				g.walk(ctx, join(dir, e.name), inside, buf)
			}
		}
		if !matched || g.dirsOnly && e.kind != unix.DT_DIR {
			continue
		}
		var stat unix.Stat_t
		if err := unix.Fstatat(fd, e.name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
			g.failed.add(join(dir, e.name), err)
			continue
		}
		g.add(dir, e.name, stat.Mtim.Nano())
	}
}

func advance(cursors []cursor, e entry) (matched bool, inside []cursor) {
	for _, c := range cursors {
		done, at := c.pattern.step(c.at, e.name, e.kind == unix.DT_DIR)
		matched = matched || done
		if at != 0 && (e.kind == unix.DT_DIR || e.kind == unix.DT_LNK) {
			inside = append(inside, cursor{c.pattern, at})
		}
	}
	return matched, inside
}

func (g *globber) add(dir, name string, modified int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.total++; len(g.newest) == maxGlobResults && modified < g.newest[maxGlobResults-1].modified {
		return
	}
	f := found{join(dir, name), modified}
	i, _ := slices.BinarySearchFunc(g.newest, f, func(a, b found) int {
		if a.modified != b.modified {
			return cmp.Compare(b.modified, a.modified)
		}
		return strings.Compare(a.path, b.path)
	})
	g.newest = slices.Insert(g.newest, i, f)[:min(len(g.newest)+1, maxGlobResults)]
}
