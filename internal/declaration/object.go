package declaration

import (
	"bytes"
	"encoding/json"
	"fmt"
	"iter"
	"maps"
	"slices"
)

const maxNesting = 200

// object is a JSON object that keeps its order, since a model fills in properties in the order that it reads them.
// A value is an *object, a []any, a json.Number, a string, a bool or nil. A nil object is empty.
type object struct {
	keys   []string
	values map[string]any
}

func (o *object) get(key string) any {
	if o == nil {
		return nil
	}
	return o.values[key]
}

func (o *object) child(key string) *object {
	child, _ := o.get(key).(*object)
	return child
}

func (o *object) list(key string) []any {
	list, _ := o.get(key).([]any)
	return list
}

func (o *object) set(key string, value any) {
	if o.values == nil {
		o.values = map[string]any{}
	}
	if _, ok := o.values[key]; !ok {
		o.keys = append(o.keys, key)
	}
	o.values[key] = value
}

func (o *object) remove(keys ...string) {
	o.keys = slices.DeleteFunc(o.keys, func(key string) bool { return slices.Contains(keys, key) })
	for _, key := range keys {
		delete(o.values, key)
	}
}

func (o *object) all() iter.Seq2[string, any] {
	return func(yield func(string, any) bool) {
		for i := 0; o != nil && i < len(o.keys) && yield(o.keys[i], o.values[o.keys[i]]); i++ {
			continue
		}
	}
}

func (o *object) clone() *object {
	if o == nil {
		return &object{}
	}
	return &object{slices.Clone(o.keys), maps.Clone(o.values)}
}

func parse(data []byte) (any, error) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	return parseValue(decoder, 0)
}

func parseValue(decoder *json.Decoder, depth int) (any, error) {
	token, err := decoder.Token()
	if err != nil || token != json.Delim('{') && token != json.Delim('[') {
		return token, err
	}
	if depth == maxNesting {
		return nil, fmt.Errorf("it is nested over %d deep", maxNesting)
	}
	items := []any{}
	for decoder.More() {
		item, err := parseValue(decoder, depth+1)
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	if _, err := decoder.Token(); err != nil || token == json.Delim('[') {
		return items, err
	}
	parsed := &object{}
	for pair := range slices.Chunk(items, 2) {
		parsed.set(pair[0].(string), pair[1])
	}
	return parsed, nil
}

func encode(value any) []byte { return appendValue(nil, value) }

func appendValue(out []byte, value any) []byte {
	switch value := value.(type) {
	case *object:
		out = append(out, '{')
		for key, item := range value.all() {
			out = append(appendValue(append(appendValue(out, key), ':'), item), ',')
		}
		return append(bytes.TrimSuffix(out, []byte(",")), '}')
	case []any:
		out = append(out, '[')
		for _, item := range value {
			out = append(appendValue(out, item), ',')
		}
		return append(bytes.TrimSuffix(out, []byte(",")), ']')
	}
	scalar, _ := json.Marshal(value) // it was parsed from JSON
	return append(out, scalar...)
}

// find returns the first object in value, or value itself, that matches.
func find(value any, matches func(*object) bool) *object {
	items, _ := value.([]any)
	if o, ok := value.(*object); ok {
		if matches(o) {
			return o
		}
		for _, item := range o.all() {
			items = append(items, item)
		}
	}
	for _, item := range items {
		if found := find(item, matches); found != nil {
			return found
		}
	}
	return nil
}
