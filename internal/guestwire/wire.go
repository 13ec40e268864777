// Package guestwire is the protocol between a worker and the guest in a sandbox, and the worker's end of it.
//
// The worker listens on a Unix socket that the sandbox sees read-only, and the guest dials every connection, so the
// worker never opens a path that a sandbox can write. A connection starts with a Hello. On the one control connection
// the worker sends Requests and the guest sends Replies. Bulk work gets a Stream of its own.
//
// A guest outlives the worker that started it, so a worker must speak every Version that was ever released.
package guestwire

import (
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/envworker/envworker/tools"
)

const (
	// Version is that of the protocol.
	Version = 1
	// SocketName is the socket's name in the directory that the worker shares with a sandbox.
	SocketName = "sock"
	// SetupTool is the name of a call that runs a Setup. No agent can name it.
	SetupTool = "envworker.setup"

	// maxTextChars leaves a tool room for its remarks around output of the greatest length.
	maxTextChars = tools.MaxChars + 10_000
	maxBlocks    = 64
)

// Kind says what a connection is for.
type Kind string

// The kinds of connection.
const (
	Control Kind = "control"
	Work    Kind = "work" // a Stream for a Job
	Network Kind = "network"
)

// Hello is the guest's first frame on a connection. Who is speaking follows from the listener, never from a frame.
type Hello struct {
	Version int    `json:"version"`
	Kind    Kind   `json:"kind"`
	Seq     uint64 `json:"seq,omitempty"` // of the Request that asked for this Stream
}

// Request asks for one thing. With none of Call, Job and Cancel it is a ping, which gets an empty Reply.
type Request struct {
	Seq uint64 `json:"seq,omitempty"`
	// Call has its input in the frame's body. The guest runs an ID once, and keeps the result until told to forget it.
	Call *tools.Call `json:"call,omitempty"`
	Job  *Job        `json:"job,omitempty"`
	// Cancel is the ID of a call to stop, with the reason in the body. It gets no Reply of its own.
	Cancel string `json:"cancel,omitempty"`
	// Forget lists calls whose results the worker has recorded.
	Forget []string `json:"forget,omitempty"`
}

// Setup is the input of SetupTool.
type Setup struct {
	Script string            `json:"script"`
	Env    map[string]string `json:"env"`
}

// Reply answers the Request with the same Seq. The frame's body has the blocks' bytes, one after another.
type Reply struct {
	Seq     uint64  `json:"seq"`
	IsError bool    `json:"is_error,omitempty"`
	Blocks  []Block `json:"blocks,omitempty"`
}

// Block describes one piece of a Reply's body.
type Block struct {
	MediaType string `json:"media_type,omitempty"` // empty for text
	Size      int    `json:"size"`
}

// NewReply splits a result into a Reply and its body.
func NewReply(seq uint64, result tools.Result) (reply Reply, body []byte) {
	reply = Reply{Seq: seq, IsError: result.IsError}
	for _, block := range result.Content {
		if block.Source == nil {
			reply.Blocks, body = append(reply.Blocks, Block{Size: len(block.Text)}), append(body, block.Text...)
		} else {
			reply.Blocks = append(reply.Blocks, Block{MediaType: block.Source.MediaType, Size: len(block.Source.Data)})
			body = append(body, block.Source.Data...)
		}
	}
	return reply, body
}

var mediaTypes = []string{"image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"}

// result puts a result together again. Whatever a guest sends, it is one that a model's API takes, or an error.
func (r Reply) result(body []byte) (tools.Result, error) {
	if len(r.Blocks) == 0 || len(r.Blocks) > maxBlocks {
		return tools.Result{}, fmt.Errorf("a result with %d blocks", len(r.Blocks))
	}
	result, chars := tools.Result{IsError: r.IsError}, 0
	for _, block := range r.Blocks {
		if block.Size < 0 || block.Size > len(body) {
			return tools.Result{}, errors.New("a block that its frame does not hold")
		}
		data := body[:block.Size]
		body = body[block.Size:]
		switch {
		case block.MediaType == "":
			if chars += utf8.RuneCount(data); chars > maxTextChars {
				return tools.Result{}, errors.New("text that should have spilled")
			}
			result.Content = append(result.Content, tools.TextBlock(string(data)))
		case slices.Contains(mediaTypes, block.MediaType) && len(data) > 0:
			result.Content = append(result.Content, tools.MediaBlock(block.MediaType, data))
		default:
			return tools.Result{}, fmt.Errorf("a block of type %.40q", block.MediaType)
		}
	}
	return result, nil
}
