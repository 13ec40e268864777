package guestwire

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/envworker/envworker/tools"
)

// A frame is the lengths of its header and its body, each as four bytes in network order, then a header in JSON, then a
// body of plain bytes. So large inputs and results are never escaped or scanned.
const (
	maxHeaderBytes = 64 << 10
	maxBodyBytes   = tools.MaxMessageBytes
	firstReadBytes = 256 << 10
)

// WriteFrame sends one frame. Writers that share w must take turns.
func WriteFrame[Header any](w io.Writer, header Header, body []byte) error {
	encoded, err := json.Marshal(header)
	if err != nil {
		return err
	}
	if len(encoded) > maxHeaderBytes || len(body) > maxBodyBytes {
		return fmt.Errorf("a frame of %d bytes is too large", len(encoded)+len(body))
	}
	var lengths [8]byte
	binary.BigEndian.PutUint32(lengths[:], uint32(len(encoded)))
	binary.BigEndian.PutUint32(lengths[4:], uint32(len(body)))
	_, err = (&net.Buffers{lengths[:], encoded, body}).WriteTo(w)
	return err
}

// ReadFrame reads one frame and no more. It returns io.EOF only if r ends before the frame starts.
func ReadFrame[Header any](r io.Reader) (header Header, body []byte, err error) {
	header, size, err := readHeader[Header](r)
	if err == nil {
		body, err = readExactly(r, size)
	}
	return header, body, err
}

// readHeader leaves the body, whose size it returns, in r.
func readHeader[Header any](r io.Reader) (header Header, size int, err error) {
	var lengths [8]byte
	if _, err := io.ReadFull(r, lengths[:]); err != nil {
		return header, 0, err
	}
	headerSize, bodySize := binary.BigEndian.Uint32(lengths[:]), binary.BigEndian.Uint32(lengths[4:])
	if headerSize > maxHeaderBytes || bodySize > maxBodyBytes {
		return header, 0, fmt.Errorf("a frame of %d bytes is too large", uint64(headerSize)+uint64(bodySize))
	}
	encoded, err := readExactly(r, int(headerSize))
	if err == nil {
		err = json.Unmarshal(encoded, &header)
	}
	return header, int(bodySize), err
}

// readExactly takes memory as bytes arrive, so a peer cannot make it hold much by announcing a size.
func readExactly(r io.Reader, size int) (data []byte, err error) {
	for len(data) < size {
		more := min(size-len(data), max(3*len(data), firstReadBytes))
		data = slices.Grow(data, more)[:len(data)+more]
		if _, err := io.ReadFull(r, data[len(data)-more:]); err != nil {
			return nil, midway(err)
		}
	}
	return data, nil
}

// midway keeps a connection that is cut from passing for one that has ended.
func midway(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
