package toolset

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v4"
)

const (
	maxDepth = 200
	// maxValues bounds a document once its aliases are expanded.
	maxValues = 1 << 20

	noBreakSpace = '\u00a0'
	noBreakHint  = "a no-break space (U+00A0); use a plain one"
)

type kind string

// The kinds of value, as messages name them.
const (
	null    kind = "null"
	boolean kind = "true or false"
	number  kind = "a number"
	text    kind = "a string"
	array   kind = "a list"
	object  kind = "an object"
)

// value is a JSON value that knows where it stood, in a JSON or a YAML file.
type value struct {
	kind         kind
	text         string   // a string's text, or the JSON of another scalar
	keys         []*value // an object's, which may repeat
	items        []*value // an array's, or the value of each key
	line, column int
}

func (v *value) problem(format string, args ...any) problem {
	return problem{line: v.line, column: v.column, message: fmt.Sprintf(format, args...)}
}

// get returns an object's value for key, or nil if it is absent or null.
func (v *value) get(key string) *value {
	if v != nil {
		for i, name := range v.keys {
			if name.text == key && v.items[i].kind != null {
				return v.items[i]
			}
		}
	}
	return nil
}

// find follows a dotted path, whose keys may hold dots too. It returns the value that is furthest along, and how much
// of the path is left.
func (v *value) find(path string) (found *value, left int) {
	found, left = v, len(path)
	for i, item := range v.items {
		name := strconv.Itoa(i)
		if v.kind == object {
			name = v.keys[i].text
		}
		if path == name {
			return item, 0
		} else if rest, ok := strings.CutPrefix(path, name+"."); ok {
			if inner, innerLeft := item.find(rest); innerLeft < left {
				found, left = inner, innerLeft
			}
		}
	}
	return found, left
}

func (v *value) appendJSON(out []byte) []byte {
	switch v.kind {
	case text:
		quoted, _ := json.Marshal(v.text) // a string always marshals
		return append(out, quoted...)
	case array, object:
		brackets := "[]"
		if v.kind == object {
			brackets = "{}"
		}
		out = append(out, brackets[0])
		for i, item := range v.items {
			if i > 0 {
				out = append(out, ',')
			}
			if v.kind == object {
				out = append(v.keys[i].appendJSON(out), ':')
			}
			out = item.appendJSON(out)
		}
		return append(out, brackets[1])
	default:
		return append(out, v.text...)
	}
}

// jsonReader reads JSON itself, because YAML parsers refuse some of it, such as surrogate pairs.
type jsonReader struct {
	data                 []byte
	tokens               *json.Decoder
	offset, line, column int // how far positions are counted
	values               int
}

// readJSON fails with a problem.
func readJSON(data []byte) (*value, error) {
	r := &jsonReader{data: data, tokens: json.NewDecoder(bytes.NewReader(data)), line: 1, column: 1}
	r.tokens.UseNumber()
	// Unmarshal gives a truer offset than the tokens do.
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(data, new(json.RawMessage))); ok {
		return nil, r.at(max(int(syntax.Offset)-1, 0)).problem("this is not JSON: %v", syntax)
	}
	return r.read(0)
}

// at returns a value with the position of offset, which never goes back.
func (r *jsonReader) at(offset int) *value {
	for ; r.offset < offset; r.offset++ {
		if c := r.data[r.offset]; c == '\n' {
			r.line, r.column = r.line+1, 1
		} else if utf8.RuneStart(c) {
			r.column++
		}
	}
	return &value{line: r.line, column: r.column}
}

func (r *jsonReader) read(depth int) (*value, error) {
	v := r.at(len(r.data) - len(bytes.TrimLeft(r.data[r.tokens.InputOffset():], " \t\r\n,:")))
	if r.values++; depth > maxDepth || r.values > maxValues {
		return nil, tooLarge(v)
	}
	token, _ := r.tokens.Token() // the syntax is checked already
	switch token := token.(type) {
	case nil:
		v.kind, v.text = null, "null"
	case bool:
		v.kind, v.text = boolean, fmt.Sprint(token)
	case json.Number:
		v.kind, v.text = number, string(token)
	case string:
		v.kind, v.text = text, token
	case json.Delim:
		if v.kind = array; token == '{' {
			v.kind = object
		}
		for r.tokens.More() {
			item, err := r.read(depth + 1)
			if err != nil {
				return nil, err
			}
			if v.kind == object && len(v.keys) == len(v.items) {
				v.keys = append(v.keys, item)
			} else {
				v.items = append(v.items, item)
			}
		}
		_, _ = r.tokens.Token() // the closing bracket
	}
	return v, nil
}

func tooLarge(v *value) problem {
	return v.problem("the document is too large: it can have %d values, nested %d deep", maxValues, maxDepth)
}

// readYAML fails with a problem.
func readYAML(data []byte) (*value, error) {
	root := &value{kind: null, line: 1, column: 1}
	for stream := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		err := stream.Decode(&document)
		if errors.Is(err, io.EOF) {
			return root, nil
		} else if syntax, ok := errors.AsType[*yaml.LoadError](err); ok {
			line := max(syntax.Mark.Line, 1)
			return nil, problem{line: line, column: max(syntax.Mark.Column, 1), message: "this is not YAML: " + cmp.Or(unseenFault(data, line), syntax.Message)}
		} else if err != nil {
			return nil, root.problem("this is not YAML: %v", err)
		}
		next, err := new(yamlReader).read(document.Content[0], 0)
		switch {
		case err != nil:
			return nil, err
		case next.kind == null:
		case root.kind != null:
			return nil, next.problem("there is more after the first YAML document; give each agent its own file")
		default:
			root = next
		}
	}
}

// unseenFault names a character that breaks YAML and that editors do not show, if one is on the line or the one before.
func unseenFault(data []byte, line int) string {
	lines := strings.Split(string(data), "\n")
	for i := min(line, len(lines)); i >= max(line-1, 1); i-- {
		if strings.HasPrefix(strings.TrimLeft(lines[i-1], " "), "\t") {
			return fmt.Sprintf("line %d is indented with a tab; use spaces", i)
		} else if strings.ContainsRune(lines[i-1], noBreakSpace) {
			return fmt.Sprintf("line %d has %s", i, noBreakHint)
		}
	}
	return ""
}

type yamlReader struct{ values, bytes int }

func (r *yamlReader) read(node *yaml.Node, depth int) (*value, error) {
	v := &value{line: node.Line, column: node.Column}
	r.values, r.bytes = r.values+1, r.bytes+len(node.Value)
	if depth > maxDepth || r.values > maxValues || r.bytes > MaxBytes {
		return nil, tooLarge(v)
	}
	switch node.Kind {
	case yaml.AliasNode:
		return r.read(node.Alias, depth+1)
	case yaml.ScalarNode:
		readScalar(node, v)
		return v, nil
	}
	v.kind = array
	for _, child := range node.Content {
		item, err := r.read(child, depth+1)
		if err != nil {
			return nil, err
		}
		v.items = append(v.items, item)
	}
	if node.Kind == yaml.MappingNode {
		return v, v.pairUp(node)
	}
	return v, nil
}

func readScalar(node *yaml.Node, v *value) {
	v.kind, v.text = text, node.Value
	kind, ok := map[string]kind{"!!null": null, "!!bool": boolean, "!!int": number, "!!float": number}[node.ShortTag()]
	var decoded any
	if !ok || node.Decode(&decoded) != nil {
		return
	}
	if kind == number && json.Valid([]byte(node.Value)) {
		v.kind = number // as it was written, with every digit
	} else if encoded, err := json.Marshal(decoded); err == nil {
		v.kind, v.text = kind, string(encoded)
	}
}

// pairUp turns a mapping's alternating items into keys and values, and adds those that << merges in.
func (v *value) pairUp(node *yaml.Node) error {
	flat, have := v.items, map[string]bool{}
	v.kind, v.items = object, nil
	var merged []*value
	for i := 0; i < len(flat); i += 2 {
		key, item := flat[i], flat[i+1]
		switch {
		case node.Content[i].ShortTag() == "!!merge" && item.kind == array:
			merged = append(merged, item.items...)
		case node.Content[i].ShortTag() == "!!merge":
			merged = append(merged, item)
		case key.kind == array || key.kind == object:
			return key.problem("a key must be a string")
		default:
			key.kind, have[key.text] = text, true
			v.keys, v.items = append(v.keys, key), append(v.items, item)
		}
	}
	for _, from := range merged {
		if from.kind != object {
			return from.problem("<< needs an alias of a mapping, such as *common")
		}
		for i, key := range from.keys {
			if !have[key.text] {
				have[key.text] = true
				v.keys, v.items = append(v.keys, key), append(v.items, from.items[i])
			}
		}
	}
	return nil
}
