// Package strictjson decodes the JSON objects that agents and their callers send. Names match exactly and come once, so
// whoever confirms or audits a call reads it as its tool does.
package strictjson

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// Decode parses an object. Its error is for the sender, and names the field.
func Decode[T any](data []byte, options ...json.Options) (value T, err error) {
	// Half a surrogate pair, which some encoders write, becomes U+FFFD.
	err = json.Unmarshal(data, &value, jsontext.AllowInvalidUTF8(true), json.JoinOptions(options...))
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		if errors.Is(err, jsontext.ErrDuplicateName) {
			return value, fmt.Errorf("%s is given twice", path(syntax.JSONPointer))
		}
		return value, fmt.Errorf("it is not valid JSON: %.200w, at byte %d", syntax.Err, syntax.ByteOffset)
	}
	meaning, ok := errors.AsType[*json.SemanticError](err)
	switch {
	case !ok:
		return value, err
	case meaning.JSONPointer == "":
		return value, errors.New("it must be a JSON object")
	case errors.Is(err, json.ErrUnknownName):
		return value, fmt.Errorf("unknown field %q", path(meaning.JSONPointer))
	}
	return value, fmt.Errorf("%s needs %s, not %s", path(meaning.JSONPointer), wanted(meaning.GoType), found(meaning))
}

func path(pointer jsontext.Pointer) string {
	return fmt.Sprintf("%.200s", strings.Join(slices.Collect(pointer.Tokens()), "."))
}

func wanted(t reflect.Type) string {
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

func found(e *json.SemanticError) string {
	switch {
	case e.JSONKind == '{':
		return "an object"
	case e.JSONKind == '[':
		return "an array"
	case e.JSONKind == '0' && len(e.JSONValue) > 0: // a fraction, or out of range
		return fmt.Sprintf("%.40s", e.JSONValue)
	case e.JSONKind == '0' || e.JSONKind == '"':
		return "a " + e.JSONKind.String()
	default:
		return e.JSONKind.String()
	}
}
