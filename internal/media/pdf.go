package media

import (
	"bytes"
	"compress/zlib"
	"errors"
	"fmt"
	"io"
)

const (
	// As base64, a PDF must leave room for the rest of a request of 32 MB.
	maxPDFBytes = 20 << 20
	maxPDFPages = 100
	// maxInflated bounds the compressed objects that are searched for the page count.
	maxInflated = 8 << 20
	// nearBytes is how far from a key the rest of its dictionary is looked for.
	nearBytes = 64 << 10
)

// checkPDF looks for what the API is known to refuse. It is no parser: a PDF that it cannot make out passes.
func checkPDF(data []byte) error {
	if len(data) > maxPDFBytes {
		return fmt.Errorf("the PDF has %d bytes, and a model takes at most %d MiB", len(data), maxPDFBytes>>20)
	}
	for _, rest := range around(data, "/Encrypt") {
		var object, generation int
		if n, _ := fmt.Sscanf(string(rest[:min(len(rest), 32)]), " %d %d R", &object, &generation); n == 2 {
			return errors.New("the PDF is encrypted, and a model takes only plain ones")
		}
	}
	if pages := max(pageCount(data), pageCount(compressedObjects(data))); pages > maxPDFPages {
		return fmt.Errorf("the PDF has %d pages, and a model takes at most %d", pages, maxPDFPages)
	}
	if last := bytes.LastIndex(data, []byte("endobj")); last >= 0 && !bytes.Contains(data[last:], []byte("%EOF")) &&
		!bytes.Contains(data[last:], []byte("trailer")) {
		return errors.New("the PDF is cut short, with no trailer after its last object")
	}
	return nil
}

// pageCount returns the largest /Count in a dictionary that has /Kids, which is that of the page tree's root.
func pageCount(data []byte) (pages int) {
	for before, after := range around(data, "/Count") {
		start, end := bytes.LastIndex(before, []byte("<<")), bytes.Index(after, []byte(">>"))
		if start < 0 || end < 0 || !bytes.Contains(before[start:], []byte("/Kids")) && !bytes.Contains(after[:end], []byte("/Kids")) {
			continue
		}
		var count int
		if _, err := fmt.Sscanf(string(after[:min(end, 32)]), "%d", &count); err == nil {
			pages = max(pages, count)
		}
	}
	return pages
}

func compressedObjects(data []byte) []byte {
	var objects bytes.Buffer
	for _, rest := range around(data, "/ObjStm") {
		_, stream, _ := bytes.Cut(rest, []byte("stream"))
		if r, err := zlib.NewReader(bytes.NewReader(bytes.TrimLeft(stream, "\r\n"))); err == nil {
			_, _ = io.CopyN(&objects, r, int64(maxInflated-objects.Len())) // what comes before a fault is still of use
		}
	}
	return objects.Bytes()
}

// around yields the bytes near each occurrence of key, on either side of it, for up to 10,000 occurrences.
func around(data []byte, key string) func(yield func(before, after []byte) bool) {
	return func(yield func(before, after []byte) bool) {
		end := 0
		for range 10_000 {
			i := bytes.Index(data[end:], []byte(key))
			if i < 0 {
				return
			}
			end += i + len(key)
			if !yield(data[max(end-nearBytes, 0):end], data[end:min(end+nearBytes, len(data))]) {
				return
			}
		}
	}
}
