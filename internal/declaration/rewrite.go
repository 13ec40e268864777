package declaration

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/envworker/envworker/internal/strictjson"
)

// maxSchemaBytes is some 30,000 tokens, which every request to the model would carry.
const maxSchemaBytes = 128 << 10

// Rewritten is an input schema in a form that the API accepts.
type Rewritten struct {
	Schema json.RawMessage
	// Note, for the tool's description, says what a union at the top level required.
	Note string
	// Renamed maps the new names of properties to the original ones.
	Renamed map[string]string
}

// Rewrite makes any input schema acceptable, or says why it cannot. The result may allow more than the original.
func Rewrite(schema json.RawMessage) (Rewritten, error) {
	root, err := parseRoot(schema)
	if err != nil {
		return Rewritten{}, err
	}
	// References can multiply a schema's size at each level, so a large one is tried again with fewer levels.
	for _, depth := range []int{32, 8, 4, 3, 2, 1} {
		in := inliner{root: root, open: []*object{root}, maxDepth: depth, budget: maxSchemaBytes}
		inlined, _ := in.schema(root).(*object)
		if err = in.err; err == nil {
			return rewriteRoot(inlined)
		} else if !errors.Is(err, errTooLarge) {
			break
		}
	}
	return Rewritten{}, err
}

func parseRoot(schema json.RawMessage) (*object, error) {
	if len(schema) == 0 {
		return &object{}, nil
	}
	value, err := parse(schema)
	if err != nil {
		return nil, fmt.Errorf("its input schema cannot be read: %w", err)
	}
	if root, ok := value.(*object); ok || value == nil || value == true {
		return root.clone(), nil
	}
	return nil, errors.New("its input schema is not a JSON object")
}

func rewriteRoot(root *object) (Rewritten, error) {
	var unions flattener
	flat, choices := unions.flatten(root)
	if flat == nil {
		return Rewritten{}, errors.New("its input schema does not describe an object")
	}
	out := &object{}
	out.set("type", "object")
	out.set("properties", &object{})
	for keyword, value := range flat.all() {
		if keyword != "type" {
			out.set(keyword, value)
		}
	}
	for name := range unions.optional.all() {
		if properties := out.child("properties"); properties.get(name) == nil {
			properties.set(name, either(unions.optional.list(name)))
		}
	}
	names := renameProperties(out)
	hideOddNames(out)
	result := Rewritten{Schema: encode(out), Renamed: map[string]string{}}
	for original, name := range names {
		result.Renamed[name] = original
	}
	for _, choice := range choices {
		var sets []string
		for _, required := range choice {
			var set []string
			for _, name := range renamed(required, names) {
				set = append(set, name.(string))
			}
			sets = append(sets, strings.Join(set, " and "))
		}
		result.Note = strings.TrimSpace(result.Note + " Give " + strings.Join(sets, "; or ") + ".")
	}
	return result, nil
}

// renameProperties gives valid names to the top-level properties that lack them, and returns those by original name.
func renameProperties(root *object) map[string]string {
	names, old, properties := map[string]string{}, root.child("properties"), &object{}
	for original, property := range old.all() {
		name := original
		if !ValidProperty(name) {
			name = strings.Trim(Sanitise(original, MaxProperty-DigestLength-1), "_")
			for !ValidProperty(name) || old.get(name) != nil || properties.get(name) != nil {
				name = Sanitise(original, MaxProperty-DigestLength-1) + "_" + Digest(name+original)
			}
			names[original] = name
		}
		if allowed, ok := property.(bool); ok { // clients take each property for an object
			stub := &object{}
			if property = stub; !allowed {
				stub.set("not", &object{})
			}
		}
		// A name in another script leaves nothing that a model could read.
		if schema, _ := property.(*object); name != original && strings.ContainsFunc(original, isForeignLetter) && schema.get("title") == nil {
			schema = schema.clone()
			schema.set("title", original)
			property = schema
		}
		properties.set(name, property)
	}
	root.set("properties", properties)
	if required := root.list("required"); required != nil {
		root.set("required", distinct(renamed(required, names)))
	}
	if len(names) > 0 { // these would speak of the original names
		root.remove("dependencies", "dependentRequired", "dependentSchemas", "propertyNames", "if", "then", "else", "not")
	}
	return names
}

func isForeignLetter(r rune) bool { return unicode.IsLetter(r) && !IsNameRune(r) }

func renamed(list []any, names map[string]string) []any {
	list = slices.Clone(list)
	for i, original := range list {
		if name, ok := names[original.(string)]; ok {
			list[i] = name
		}
	}
	return list
}

// hideOddNames turns each nested property whose name the API might refuse into a pattern that means the same.
func hideOddNames(value any) {
	list, _ := value.([]any)
	for _, item := range list {
		hideOddNames(item)
	}
	schema, ok := value.(*object)
	if !ok {
		return
	}
	for name, property := range schema.child("properties").clone().all() {
		if !ValidProperty(name) {
			patterns := schema.child("patternProperties").clone()
			patterns.set("^"+regexp.QuoteMeta(name)+"$", property)
			schema.set("patternProperties", patterns)
			schema.child("properties").remove(name)
		}
	}
	for keyword, value := range schema.all() {
		switch ShapeOf(keyword) {
		case Schema, SchemaList:
			hideOddNames(value)
		case SchemaMap:
			for _, item := range schema.child(keyword).all() {
				hideOddNames(item)
			}
		}
	}
}

// Restore gives the properties of a call's input their original names. Values keep their bytes.
func (r Rewritten) Restore(input json.RawMessage) (json.RawMessage, error) {
	if input = bytes.TrimSpace(input); len(input) == 0 || string(input) == "null" {
		return json.RawMessage("{}"), nil
	}
	if input[0] != '{' {
		return nil, errors.New("the input must be a JSON object")
	}
	// Of a field that is given twice, the server could read another value than whoever confirmed the call.
	arguments, err := strictjson.Decode[map[string]json.RawMessage](input)
	if err != nil {
		return nil, fmt.Errorf("invalid input: %w", err)
	}
	if len(r.Renamed) == 0 {
		return input, nil
	}
	for name, original := range r.Renamed {
		if value, ok := arguments[name]; ok {
			arguments[original] = value
			delete(arguments, name)
		}
	}
	return json.Marshal(arguments)
}

// Sanitise returns at most limit characters of text, with _ for each that may not stand in a name.
func Sanitise(text string, limit int) string {
	text = strings.Map(func(r rune) rune {
		if IsNameRune(r) {
			return r
		}
		return '_'
	}, text)
	return text[:min(len(text), limit)]
}

// DigestLength is the length of a Digest.
const DigestLength = 8

// Digest keeps apart the names that Sanitise would make the same. Agents store such names, so it must never change.
func Digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:DigestLength/2])
}
