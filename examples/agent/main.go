// Command agent is an agent loop on the Messages API whose tools run in a sandbox behind a hub.
//
//	export ANTHROPIC_API_KEY=... ENVWORKER_HUB_URL=... ENVWORKER_API_TOKEN=...
//	go run ./examples/agent 'Write a prime sieve in Python, and run it'
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/packages/param"
)

const maxTurns = 50

func main() {
	model := flag.String("model", anthropic.ModelClaudeOpus5_6, "the model to use")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, *model, strings.Join(flag.Args(), " "))
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "agent:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, model anthropic.Model, task string) (err error) {
	if task == "" {
		return errors.New("give the task as an argument")
	}
	var session struct{ ID string }
	if err := hub(ctx, "POST", "/v1/sessions", nil, &session); err != nil {
		return err
	}
	path := "/v1/sessions/" + session.ID
	defer func() { err = errors.Join(err, hub(context.WithoutCancel(ctx), "DELETE", path, nil, &session)) }()

	// The hub's tool definitions and result blocks are the Messages API's own, so both pass through unchanged.
	var offer struct{ Tools []json.RawMessage }
	if err := hub(ctx, "GET", path+"/tools", nil, &offer); err != nil {
		return err
	}
	request := anthropic.MessageNewParams{
		Model: model, MaxTokens: 8192, Tools: verbatim[anthropic.ToolUnionParam](offer.Tools),
		Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock(task))},
	}
	client := anthropic.NewClient()
	for range maxTurns {
		message, err := client.Messages.New(ctx, request)
		if err != nil {
			return err
		}
		var results []anthropic.ContentBlockParamUnion
		for _, block := range message.Content {
			if block.Type == "text" {
				fmt.Println(block.Text)
			} else if block.Type == "tool_use" && message.StopReason == anthropic.StopReasonToolUse {
				result, err := call(ctx, path, block.AsToolUse())
				if err != nil {
					return err
				}
				results = append(results, anthropic.ContentBlockParamUnion{OfToolResult: result})
			}
		}
		if message.StopReason == anthropic.StopReasonEndTurn {
			return nil
		} else if len(results) == 0 {
			return fmt.Errorf("the model stopped early: %s", message.StopReason)
		}
		request.Messages = append(request.Messages, message.ToParam(), anthropic.NewUserMessage(results...))
	}
	return fmt.Errorf("the task is not done after %d turns", maxTurns)
}

// call runs a tool. The model's ID is the call's, so it runs once however often the request is sent.
func call(ctx context.Context, session string, use anthropic.ToolUseBlock) (*anthropic.ToolResultBlockParam, error) {
	fmt.Fprintf(os.Stderr, "> %s %.200s\n", use.Name, use.Input)
	var result struct {
		Content []json.RawMessage `json:"content"`
		IsError bool              `json:"is_error"`
	}
	err := hub(ctx, "POST", session+"/calls", map[string]any{"id": use.ID, "name": use.Name, "input": use.Input}, &result)
	return &anthropic.ToolResultBlockParam{
		ToolUseID: use.ID, IsError: anthropic.Bool(result.IsError),
		Content: verbatim[anthropic.ToolResultBlockParamContentUnion](result.Content),
	}, err
}

// verbatim has the SDK send JSON values as they are.
func verbatim[T param.ParamStruct, P param.InferPtr[T]](values []json.RawMessage) []T {
	params := make([]T, len(values))
	for i, value := range values {
		params[i] = param.Override[T, P](value)
	}
	return params
}
