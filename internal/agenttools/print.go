// Package agenttools declares MCP tools to an agent: as a list for its file, or through the Managed Agents API.
package agenttools

import (
	"bytes"
	"encoding/json"
	"encoding/json/jsontext"
	jsonv2 "encoding/json/v2"
	"fmt"
	"io"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v4"

	"github.com/envworker/envworker/internal/declaration"
	"github.com/envworker/envworker/tools"
)

// custom is an entry of an agent's tools.
type custom struct {
	Type string `json:"type"`
	tools.Definition
	// Rest is what the agent's owner has set, such as a permission policy.
	Rest jsontext.Value `json:",embed"`
}

func entry(tool tools.Definition) json.RawMessage {
	return custom{Type: "custom", Definition: tool}.entry()
}

func (c custom) entry() json.RawMessage {
	data, _ := jsonv2.Marshal(c, json.DefaultOptionsV1()) // the bridge has checked the schema
	return data
}

func checkCount(n int) error {
	if n > declaration.MaxTools {
		return fmt.Errorf("an agent takes %d custom tools, and this would be %d; narrow them with allow, deny or --profile", declaration.MaxTools, n)
	}
	return nil
}

// Print writes the tools key of an agent file: the built-in toolset, and then each tool.
func Print(w io.Writer, offered []tools.Definition, asJSON bool) error {
	if err := checkCount(len(offered)); err != nil {
		return err
	}
	entries := []json.RawMessage{json.RawMessage(`{"type":"agent_toolset_20260401"}`)}
	for _, tool := range offered {
		entries = append(entries, entry(tool))
	}
	data, err := json.MarshalIndent(map[string][]json.RawMessage{"tools": entries}, "", "  ")
	if err != nil {
		return err
	}
	if asJSON {
		_, err = fmt.Fprintf(w, "%s\n", data)
		return err
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	root, err := toYAML(decoder)
	if err != nil {
		return err
	}
	encoder := yaml.NewEncoder(w)
	encoder.SetIndent(2)
	if err := encoder.Encode(root); err != nil {
		return err
	}
	return encoder.Close()
}

// toYAML reads one JSON value, and keeps its order and its digits.
func toYAML(decoder *json.Decoder) (*yaml.Node, error) {
	token, err := decoder.Token()
	if err != nil {
		return nil, err
	}
	node := &yaml.Node{}
	switch token := token.(type) {
	case json.Number:
		node.Kind, node.Value = yaml.ScalarNode, string(token)
	case json.Delim:
		if node.Kind = yaml.MappingNode; token == '[' {
			node.Kind = yaml.SequenceNode
		}
		for decoder.More() {
			child, err := toYAML(decoder)
			if err != nil {
				return nil, err
			}
			node.Content = append(node.Content, child)
		}
		_, err = decoder.Token()
	case string:
		node.Kind, node.Tag, node.Value = yaml.ScalarNode, "!!str", token
		if plain, _ := yaml.Marshal(token); string(plain) != token+"\n" && !isProse(token) || token == "<<" || token == "=" {
			node.Style = yaml.DoubleQuotedStyle
		}
	default:
		err = node.Encode(token)
	}
	return node, err
}

// isProse reports whether text has several lines that a YAML block holds safely.
func isProse(text string) bool {
	odd := func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }
	return strings.Contains(text, "\n") && text == strings.TrimSpace(text) && !strings.ContainsFunc(text, odd)
}
