package fs

import (
	"bytes"
	"errors"
	"io"
	"syscall"

	"golang.org/x/text/encoding/unicode"
)

const (
	// chunkBytes is how much is read at once. It stays within a processor's cache.
	chunkBytes = 128 << 10
	// sniffBytes is how much of a file decides whether it is text.
	sniffBytes = 32 << 10

	utf8Mark = "\xef\xbb\xbf"
)

var newline = []byte{'\n'}

// descriptor reads an open file with plain system calls, which cost less than an os.File's and never wait.
type descriptor int

func (d descriptor) Read(p []byte) (int, error) {
	for {
		switch n, err := syscall.Read(int(d), p); {
		case errors.Is(err, syscall.EINTR):
		case err != nil && !errors.Is(err, syscall.EAGAIN):
			return 0, err
		case n <= 0:
			return 0, io.EOF
		default:
			return n, nil
		}
	}
}

// fill reads until buf is full or r ends.
func fill(r io.Reader, buf []byte) (n int, ended bool, err error) {
	n, err = io.ReadFull(r, buf)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return n, true, nil
	}
	return n, false, err
}

func isUTF16(start []byte) bool {
	return bytes.HasPrefix(start, []byte("\xff\xfe")) || bytes.HasPrefix(start, []byte("\xfe\xff"))
}

// sniff reads the start of a file into buf, and returns it with a reader for the rest, which is nil if there is none.
// UTF-16 with a byte order mark comes out as UTF-8.
func sniff(r io.Reader, buf []byte) (start []byte, rest io.Reader, err error) {
	n, ended, err := fill(r, buf[:sniffBytes])
	if err == nil && isUTF16(buf[:n]) {
		whole := io.MultiReader(bytes.NewReader(bytes.Clone(buf[:n])), r)
		r = unicode.UTF16(unicode.LittleEndian, unicode.ExpectBOM).NewDecoder().Reader(whole)
		n, ended, err = fill(r, buf[:sniffBytes])
	}
	if ended {
		r = nil
	}
	return buf[:n], r, err
}

func isBinary(start []byte) bool { return bytes.IndexByte(start, 0) >= 0 }
