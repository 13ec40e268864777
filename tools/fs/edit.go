package fs

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"unicode/utf8"

	"github.com/envworker/envworker/tools"
)

const (
	maxEditBytes = 64 << 20
	// maxGrowth bounds what one edit adds to a file, since replace_all multiplies new_string.
	maxGrowth = 64 << 20
)

var crlf = []byte("\r\n")

type editInput struct {
	FilePath   string `json:"file_path"`
	OldString  string `json:"old_string"`
	NewString  string `json:"new_string"`
	ReplaceAll bool   `json:"replace_all"`
}

func (t Tools) edit(call tools.Call) (tools.Result, error) {
	in, err := tools.Decode[editInput](call.Input, "file_path", "old_string", "new_string")
	if err != nil {
		return tools.Result{}, err
	}
	path, err := t.resolve("file_path", in.FilePath)
	if err != nil {
		return tools.Result{}, err
	}
	if in.OldString == "" {
		return tools.Result{}, errors.New("invalid input: old_string is empty; give the text to replace, or use write for a whole file")
	}
	changing.Lock()
	defer changing.Unlock()
	matches, err := t.editFile(path, in)
	if err != nil {
		return tools.Result{}, explain(path, err)
	}
	return tools.Text(fmt.Sprintf("Replaced %s in %s", count(matches, "occurrence"), path)), nil
}

func (t Tools) editFile(path string, in editInput) (matches int, err error) {
	file, info, err := openRegular(path, os.O_RDWR)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	const copies = 3 // as it is, without carriage returns, and edited
	if limit := min(maxEditBytes, t.spare()/copies); info.Size() > limit {
		return 0, fmt.Errorf("it has %d bytes, and edit takes up to %d MiB; use sed in bash", info.Size(), limit>>20)
	}
	data := make([]byte, info.Size())
	n, _, err := fill(descriptor(file.Fd()), data)
	if err != nil {
		return 0, err
	}
	c := newChange(data[:n], in)
	if matches, err = c.count(in.ReplaceAll); err != nil {
		return 0, err
	}
	growth := int64(matches) * int64(len(c.newCRLF)-len(c.old))
	if limit := min(maxGrowth, t.spare()-copies*info.Size()); growth > limit {
		return 0, fmt.Errorf("the edit would add %d bytes, and the limit is %d MiB; use sed in bash", growth, limit>>20)
	}
	offset, rest := c.apply(max(int(growth), 0))
	return matches, errors.Join(overwrite(file, info, int64(offset), rest), file.Close())
}

// change replaces text in a file's bytes. A model sees no difference between LF and CRLF, so unless old has a
// carriage return of its own, the search is in a copy with LF alone, and new gets the ending of the line it lands on.
type change struct {
	data, searched    []byte
	old, new, newCRLF []byte
}

func newChange(data []byte, in editInput) change {
	c := change{data: data, searched: data, old: []byte(in.OldString), new: []byte(in.NewString)}
	c.newCRLF = c.new
	if !bytes.ContainsRune(c.old, '\r') && bytes.Contains(data, crlf) {
		c.searched = bytes.ReplaceAll(data, crlf, newline)
		c.newCRLF = bytes.ReplaceAll(bytes.ReplaceAll(c.new, crlf, newline), newline, crlf)
	}
	return c
}

func (c change) count(all bool) (int, error) {
	const choose = "add lines around it to pick one, or set replace_all"
	switch n := bytes.Count(c.searched, c.old); {
	case n == 0:
		return 0, fmt.Errorf("old_string was not found; %s", c.adviseOnMiss())
	case all:
		return n, nil
	case n > 1:
		return 0, fmt.Errorf("old_string occurs %d times; %s", n, choose)
	case bytes.Contains(c.searched[bytes.Index(c.searched, c.old)+1:], c.old):
		return 0, errors.New("old_string occurs 2 or more times, overlapping itself; " + choose)
	}
	return 1, nil
}

func (c change) adviseOnMiss() string {
	if isUTF16(c.data) {
		return "the file is UTF-16, so convert it with iconv first"
	}
	if bytes.ContainsRune(c.old, utf8.RuneError) && !utf8.Valid(c.data) {
		return "U+FFFD stands for a byte of the file that is not UTF-8, so match the text beside it, or use sed in bash"
	}
	if bytes.Contains(c.old, crlf) && bytes.Contains(bytes.ReplaceAll(c.data, crlf, newline), bytes.ReplaceAll(c.old, crlf, newline)) {
		return "its line endings differ from the file's, so give it with LF alone, which matches both kinds"
	}
	firstLine, _, _ := bytes.Cut(bytes.TrimSpace(c.old), newline)
	if i := bytes.Index(c.searched, bytes.TrimSpace(firstLine)); i >= 0 && len(firstLine) > 0 {
		return fmt.Sprintf("its first line is at line %d, so read the file there and copy the text exactly, with its spaces and tabs",
			bytes.Count(c.searched[:i], newline)+1)
	}
	return "read the file again, and copy the text exactly"
}

// apply returns the offset of the first match, and the new content from there on.
func (c change) apply(growth int) (offset int, rest []byte) {
	searchedAt := bytes.Index(c.searched, c.old)
	offset = c.skip(0, searchedAt)
	rest = make([]byte, 0, len(c.data)-offset+growth)
	lineEnd := -1
	for at := offset; ; {
		if lineEnd < at {
			lineEnd = at + indexOrEnd(c.data[at:], '\n')
		}
		if c.endsInCRLF(lineEnd) {
			rest = append(rest, c.newCRLF...)
		} else {
			rest = append(rest, c.new...)
		}
		at, searchedAt = c.skip(at, len(c.old)), searchedAt+len(c.old)
		gap := bytes.Index(c.searched[searchedAt:], c.old)
		if gap < 0 {
			return offset, append(rest, c.data[at:]...)
		}
		next := c.skip(at, gap)
		rest = append(rest, c.data[at:next]...)
		at, searchedAt = next, searchedAt+gap
	}
}

// skip returns the offset in data that is n searched bytes after at.
func (c change) skip(at, n int) int {
	if len(c.searched) == len(c.data) {
		return at + n
	}
	for ; n > 0; n-- {
		if c.data[at] == '\r' && bytes.HasPrefix(c.data[at:], crlf) {
			at++
		}
		at++
	}
	return at
}

// endsInCRLF takes a last line that has no ending for CRLF, since newCRLF differs from new only in a file with some.
func (c change) endsInCRLF(lineEnd int) bool {
	return lineEnd == len(c.data) || lineEnd > 0 && c.data[lineEnd-1] == '\r'
}

func indexOrEnd(data []byte, b byte) int {
	if i := bytes.IndexByte(data, b); i >= 0 {
		return i
	}
	return len(data)
}
