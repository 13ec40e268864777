// Package media turns images and PDFs into content blocks that the Messages API accepts. One that it refuses would
// stay in a conversation's history and fail every later request, so they are checked, and images are scaled to fit.
package media

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/envworker/envworker/tools"
)

const (
	// MaxBytes is the size of the largest image or PDF that is worth passing to Block.
	MaxBytes = 64 << 20
	// MaxMemory is the most that Block spends on decoding an image: enough for a photograph of 60 megapixels.
	MaxMemory = 320 << 20

	pdfType = "application/pdf"
)

// ErrUnknown means that the data is neither an image of a supported kind nor a PDF.
var ErrUnknown = errors.New("it is not a PNG, JPEG, GIF or WebP image, or a PDF")

// Type gives the media type that the first bytes of a file show, or "" if Block does not take it.
func Type(start []byte) string {
	has := func(offset int, magic string) bool {
		return len(start) >= offset && bytes.HasPrefix(start[offset:], []byte(magic))
	}
	switch {
	case has(0, "\x89PNG\r\n\x1a\n"):
		return "image/png"
	case has(0, "\xff\xd8\xff"):
		return "image/jpeg"
	case has(0, "GIF87a"), has(0, "GIF89a"):
		return "image/gif"
	case has(0, "RIFF") && has(8, "WEBP"):
		return "image/webp"
	case has(0, "%PDF-"):
		return pdfType
	}
	return ""
}

// Block returns data as an image or document block, going by its bytes. If it had to change an image, note says how.
// An error says why the API would refuse the data, in words meant for the model.
func Block(data []byte) (block tools.Block, note string, err error) {
	return BlockWithin(data, MaxMemory)
}

// BlockWithin is Block for a caller that can spare only so many bytes of memory.
func BlockWithin(data []byte, memory int64) (block tools.Block, note string, err error) {
	switch mediaType := Type(data); mediaType {
	case "":
		return tools.Block{}, "", ErrUnknown
	case pdfType:
		if err := checkPDF(data); err != nil {
			return tools.Block{}, "", fmt.Errorf("%w; extract its text (pdftotext), or some of its pages (qpdf)", err)
		}
		return tools.MediaBlock(pdfType, data), "", nil
	default:
		return fitImage(mediaType, data, min(memory, MaxMemory))
	}
}
