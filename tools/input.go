package tools

import (
	"encoding/json"
	"fmt"

	"github.com/envworker/envworker/internal/strictjson"
)

// Decode parses a call's input into a struct. Its error names the field that is missing, mistyped or given twice.
func Decode[T any](input json.RawMessage, required ...string) (T, error) {
	if len(input) == 0 {
		input = json.RawMessage("{}")
	}
	value, err := strictjson.Decode[T](input)
	var fields map[string]*present
	if err == nil && len(required) > 0 {
		fields, err = strictjson.Decode[map[string]*present](input)
	}
	if err != nil {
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
