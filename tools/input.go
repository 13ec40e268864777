package tools

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
)

// Decode parses a call's input into a struct. Its error names the field that is missing or mistyped.
func Decode[T any](input json.RawMessage, required ...string) (T, error) {
	var value T
	if len(input) == 0 {
		input = json.RawMessage("{}")
	}
	err := json.Unmarshal(input, &value)
	if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && mistyped.Field != "" {
		return value, fmt.Errorf("invalid input: %s needs %s, not %s", mistyped.Field, jsonKind(mistyped.Type), mistyped.Value)
	}
	if err != nil {
		return value, errors.New("invalid input: it must be a JSON object")
	}
	if len(required) == 0 {
		return value, nil
	}
	var fields map[string]*present
	if err := json.Unmarshal(input, &fields); err != nil {
		return value, fmt.Errorf("invalid input: %w", err)
	}
	for _, name := range required {
		if fields[name] == nil {
			return value, fmt.Errorf("invalid input: %s is required", name)
		}
	}
	return value, nil
}

// present decodes any value without keeping it.
type present struct{}

func (*present) UnmarshalJSON([]byte) error { return nil }

func jsonKind(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "a string"
	case reflect.Bool:
		return "true or false"
	case reflect.Slice, reflect.Array:
		return "an array"
	case reflect.Struct, reflect.Map:
		return "an object"
	default:
		return "an integer"
	}
}
