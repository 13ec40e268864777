package mcpbridge

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/envworker/envworker/internal/declaration"
	"github.com/envworker/envworker/internal/media"
	"github.com/envworker/envworker/tools"
)

// What one result may show. More would crowd out, or exceed, a request to the model.
const (
	maxMedia      = 20
	maxMediaBytes = 16 << 20
)

// reply is the result of tools/call.
type reply struct {
	Content       []content                  `json:"content"`
	Structured    json.RawMessage            `json:"structuredContent"`
	IsError       bool                       `json:"isError"`
	ResultType    string                     `json:"resultType"`
	RequestState  string                     `json:"requestState"`
	InputRequests map[string]json.RawMessage `json:"inputRequests"`
}

// content has the fields of every kind of item, and of an embedded resource.
type content struct {
	Type        string   `json:"type"`
	Text        string   `json:"text"`
	Data        string   `json:"data"`
	Blob        string   `json:"blob"`
	MimeType    string   `json:"mimeType"`
	URI         string   `json:"uri"`
	Name        string   `json:"name"`
	Description string   `json:"description"`
	Resource    *content `json:"resource"`
}

// parseReply reads the usual reply in one pass. In any other, an item that is not understood becomes its JSON.
func parseReply(raw json.RawMessage) reply {
	var r reply
	if err := json.Unmarshal(raw, &r); err == nil && r.Content != nil && !slices.ContainsFunc(r.Content, content.unknown) {
		return r
	}
	var loose struct {
		Content []json.RawMessage `json:"content"`
	}
	if err := json.Unmarshal(raw, &loose); err != nil || loose.Content == nil && r.Structured == nil && len(raw) > len("null") {
		loose.Content = []json.RawMessage{raw}
	}
	r.Content = make([]content, len(loose.Content))
	for i, item := range loose.Content {
		if json.Unmarshal(item, &r.Content[i]) != nil || r.Content[i].unknown() {
			r.Content[i] = content{Type: "text", Text: string(item)}
		}
	}
	return r
}

func (c content) unknown() bool {
	return !slices.Contains([]string{"text", "image", "audio", "resource_link"}, c.Type) && (c.Type != "resource" || c.Resource == nil)
}

// converter turns a reply into blocks that the Messages API takes.
type converter struct {
	callID                   string
	save                     func(name string, data []byte) (string, error)
	blocks                   []tools.Block
	shown, shownBytes, saved int
}

func (r reply) result(callID string, caller Caller) tools.Result {
	out := converter{callID: callID, save: caller.Save}
	for _, item := range r.Content {
		switch item.Type {
		case "text":
			out.text(item.Text)
		case "image", "audio":
			out.binary(item.Type, item, item.Data)
		case "resource_link":
			out.text(strings.TrimSpace(fmt.Sprintf("[resource link: %s] %s", label(item.Name, item.URI, item.MimeType), item.Description)))
		case "resource":
			if resource := *item.Resource; resource.Blob != "" {
				out.binary("resource", resource, resource.Blob)
			} else {
				out.text(fmt.Sprintf("[resource: %s]\n%s", label(resource.URI, resource.MimeType), resource.Text))
			}
		}
	}
	if r.addsStructure() {
		out.text(string(r.Structured))
	}
	if len(out.blocks) == 0 && r.IsError {
		return tools.Errorf("The tool failed, and gave no reason.")
	} else if len(out.blocks) == 0 {
		return tools.Text("")
	}
	return tools.Result{Content: out.blocks, IsError: r.IsError}
}

func label(parts ...string) string {
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), ", ")
}

func (c *converter) text(text string) {
	if strings.TrimSpace(text) != "" {
		c.blocks = append(c.blocks, tools.TextBlock(text))
	}
}

// binary goes by the bytes, since the API refuses an image that is not of its stated type.
func (c *converter) binary(kind string, item content, encoded string) {
	what := kind + ": " + cmp.Or(label(item.URI, item.MimeType), "no type given")
	data, err := decodeBase64(encoded)
	if err != nil {
		c.text(fmt.Sprintf("[%s; left out, as it is not valid base64]", what))
		return
	}
	var block tools.Block
	var note string
	if err = errors.New("a result shows no more images or documents"); c.shown < maxMedia && c.shownBytes < maxMediaBytes || media.Type(data) == "" {
		block, note, err = media.Block(data)
	}
	switch {
	case err == nil && c.shownBytes+len(block.Source.Data) <= maxMediaBytes:
		if item.URI != "" || note != "" {
			c.text("[" + label(what, note) + "]")
		}
		c.blocks, c.shown, c.shownBytes = append(c.blocks, block), c.shown+1, c.shownBytes+len(block.Source.Data)
	case errors.Is(err, media.ErrUnknown) && kind != "audio" && utf8.Valid(data) && !bytes.Contains(data, []byte{0}):
		c.text(fmt.Sprintf("[%s]\n%s", what, data))
	case errors.Is(err, media.ErrUnknown):
		c.text(fmt.Sprintf("[%s, %d bytes%s]", what, len(data), cmp.Or(c.keep(item, data), "; left out, as a model cannot take it")))
	default:
		why := cmp.Or(err, fmt.Errorf("a result shows at most %d MiB", maxMediaBytes>>20))
		c.text(fmt.Sprintf("[%s, %d bytes; not shown: %v%s]", what, len(data), why, c.keep(item, data)))
	}
}

// keep saves data where the session's other tools can work on it.
func (c *converter) keep(item content, data []byte) string {
	if c.save == nil || c.saved == maxMedia {
		return ""
	}
	c.saved++
	mediaType, _, _ := strings.Cut(item.MimeType, ";")
	_, subtype, _ := strings.Cut(mediaType, "/")
	extension := declaration.Sanitise(cmp.Or(strings.TrimPrefix(path.Ext(item.URI), "."), subtype, "bin"), 16)
	file, err := c.save(fmt.Sprintf("%s.%d.%s", c.callID, c.saved, extension), data)
	if err != nil {
		return fmt.Sprintf("; it could not be saved: %v", err)
	}
	return "; saved to: " + file + " "
}

// decodeBase64 also takes a data: URL, the URL alphabet and missing padding, all of which servers send.
func decodeBase64(text string) ([]byte, error) {
	if strings.HasPrefix(text, "data:") {
		_, text, _ = strings.Cut(text, ",")
	}
	text = strings.TrimRight(text, "=\r\n")
	if data, err := base64.RawStdEncoding.DecodeString(text); err == nil {
		return data, nil
	}
	return base64.RawURLEncoding.DecodeString(text)
}

// addsStructure reports whether structuredContent holds a value that the content lacks. Most servers send everything
// twice, but some send only a summary as text.
func (r reply) addsStructure() bool {
	same := func(item content) bool { return item.Text == string(r.Structured) }
	if len(r.Structured) == 0 || string(r.Structured) == "null" || slices.ContainsFunc(r.Content, same) {
		return false
	}
	said, blank := map[string]bool{}, true
	for _, item := range r.Content {
		blank = blank && item.Type == "text" && strings.TrimSpace(item.Text) == ""
		for part := &item; part != nil; part = part.Resource {
			for _, value := range append(scalars([]byte(part.Text)), part.Text, part.Data, part.Blob, part.Type, part.MimeType, part.URI, part.Name) {
				said[value] = true
			}
		}
	}
	return blank || slices.ContainsFunc(scalars(r.Structured), func(value string) bool { return !said[value] })
}

// scalars returns the strings, numbers and booleans in JSON, as text. It returns none for what is not JSON.
func scalars(data []byte) (found []string) {
	var root any
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	_ = decoder.Decode(&root)
	for pending := []any{root}; len(pending) > 0; {
		value := pending[len(pending)-1]
		pending = pending[:len(pending)-1]
		switch value := value.(type) {
		case map[string]any:
			pending = slices.AppendSeq(pending, maps.Values(value))
		case []any:
			pending = append(pending, value...)
		case nil:
		default:
			found = append(found, fmt.Sprint(value))
		}
	}
	return found
}
