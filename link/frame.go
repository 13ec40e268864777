package link

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/envworker/envworker/tools"
)

// Subprotocol names this version of the protocol in the websocket handshake.
const Subprotocol = "envworker.v1"

const (
	maxHeaderBytes = 64 << 10
	maxBodyBytes   = tools.MaxMessageBytes
	maxFrameBytes  = maxHeaderBytes + 1 + maxBodyBytes
	// maxErrorRunes fits in a header even if each rune takes six bytes as JSON.
	maxErrorRunes = 10_000
)

// The types of frame.
const (
	typeChallenge = "challenge"
	typeHello     = "hello"
	typeWelcome   = "welcome"
	typeStatus    = "status"
	typeReply     = "reply"
	typeAbort     = "abort"
	typeData      = "data"
	typeCredit    = "credit"

	// Requests, which the control plane sends. Each gets one reply.
	typeOpen        = "open"
	typeSessions    = "sessions"
	typeCall        = "call"
	typeCancel      = "cancel"
	typeHeld        = "held"
	typeConfirm     = "confirm"
	typeTools       = "tools"
	typeUpdateTools = "update_tools"
	typeAddThread   = "add_thread"
	typePack        = "pack"
	typeUnpack      = "unpack"
	typeDelete      = "delete"
)

// A frame is one websocket message: a line of JSON, then a body. The body stands apart so that inputs and file data
// pass through without being parsed or copied.
type frame struct {
	Type    string `json:"type"`
	ID      uint64 `json:"id,omitempty"` // of the request that this frame is, or belongs to
	Session string `json:"session,omitempty"`
	Call    string `json:"call,omitempty"`
	Thread  string `json:"thread,omitempty"`
	Parent  string `json:"parent,omitempty"`
	Name    string `json:"name,omitempty"`
	Dir     string `json:"dir,omitempty"`
	Recall  bool   `json:"recall,omitempty"`
	Allow   bool   `json:"allow,omitempty"`
	Message string `json:"message,omitempty"`
	Error   *Error `json:"error,omitempty"`

	body  []byte
	piece *[pieceBytes]byte // holds the body of a data frame that was received
}

// challenge is the body of the first frame.
type challenge struct {
	Nonce []byte `json:"nonce"`
}

// hello is the body of a worker's first frame.
type hello struct {
	PublicKey []byte            `json:"public_key"`
	Signature []byte            `json:"signature"`
	BootID    string            `json:"boot_id"`
	Name      string            `json:"name"`
	Version   string            `json:"version"`
	Labels    map[string]string `json:"labels,omitempty"`
	update
}

// update is the body of a status frame. Its lists hold only what has changed on this connection.
type update struct {
	Status  Status             `json:"status"`
	Tools   []tools.Definition `json:"tools,omitzero"`
	Added   []string           `json:"added,omitempty"`
	Removed []string           `json:"removed,omitempty"`
}

// header returns the frame's first line, or TooLarge if the peer would refuse the frame.
func (f *frame) header() ([]byte, error) {
	line, err := encode(f)
	if err != nil {
		return nil, err
	}
	return append(line, '\n'), checkSize(len(line), len(f.body))
}

func checkSize(header, body int) error {
	if header > maxHeaderBytes {
		return Errorf(TooLarge, "the names, paths and other fields of a frame are over the limit of %d bytes", maxHeaderBytes)
	}
	if body > maxBodyBytes {
		return Errorf(TooLarge, "the message is over the limit of %d MiB", maxBodyBytes>>20)
	}
	return nil
}

// parseFrame reads a message. With an error it also returns what it could read, so that the request can be answered.
func parseFrame(message []byte) (frame, error) {
	var f frame
	line, body, _ := bytes.Cut(message, []byte{'\n'})
	if err := checkSize(len(line), 0); err != nil {
		return f, err
	}
	if err := json.Unmarshal(line, &f); err != nil {
		return f, Errorf(Invalid, "a frame must start with a JSON object on one line: %v", err)
	}
	if f.Type == "" {
		return f, Errorf(Invalid, "the frame has no type")
	}
	if len(body) > 0 {
		f.body = body
	}
	return f, checkSize(0, len(body))
}

// decode parses the frame's body.
func (f *frame) decode(into any) error {
	if err := json.Unmarshal(f.body, into); err != nil {
		return Errorf(Invalid, "the body of the %.40s frame is not valid: %v", f.Type, err)
	}
	return nil
}

// failure is the reply to a request that failed.
func failure(id uint64, err error) frame {
	message := []rune(err.Error())
	if len(message) > maxErrorRunes {
		message = append(message[:maxErrorRunes], []rune(" [the rest is cut]")...)
	}
	return frame{Type: typeReply, ID: id, Error: &Error{Type: TypeOf(err), Message: string(message)}}
}

// encode is json.Marshal without the escapes for HTML, which can make text six times longer.
func encode(value any) ([]byte, error) {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return nil, fmt.Errorf("encode a frame: %w", err)
	}
	return out.Bytes()[:out.Len()-1], nil
}
