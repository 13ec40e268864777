package declaration

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var errTooLarge = fmt.Errorf("its input schema is over %d KiB", maxSchemaBytes>>10)

// inliner copies a schema into draft 2020-12 with no references. It drops keywords that are not valid there: the
// server still checks its own arguments, while the API would refuse every tool for the sake of one.
type inliner struct {
	root     *object
	open     []*object // the schemas being expanded, outermost first
	maxDepth int       // of references within references
	budget   int       // bytes left
	err      error
}

// schema returns an *object or a bool.
func (in *inliner) schema(value any) any {
	source, ok := value.(*object)
	if in.spend(2); !ok || in.err != nil {
		if allowed, ok := value.(bool); ok {
			return allowed
		}
		return &object{}
	}
	out := &object{}
	var targets []any
	for keyword, value := range modernise(source).all() {
		if reference, ok := value.(string); ok && ShapeOf(keyword) == Reference {
			targets = append(targets, in.follow(reference))
		} else if value, ok := in.keyword(keyword, value); ok {
			in.spend(len(keyword) + 4)
			out.set(keyword, value)
		}
	}
	for _, target := range targets {
		if target == false {
			return false
		}
		target, _ := target.(*object)
		out = intersect(out, target)
	}
	return out
}

func (in *inliner) spend(bytes int) {
	if in.budget -= bytes; in.budget < 0 && in.err == nil {
		in.err = errTooLarge
	}
}

func (in *inliner) keyword(keyword string, value any) (any, bool) {
	switch keyword {
	case "$defs", "definitions", "$schema", "$id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "discriminator":
		return nil, false // they serve references
	}
	switch ShapeOf(keyword) {
	case Reference:
		return nil, false
	case Schema:
		return in.schema(value), is[*object](value) || is[bool](value)
	case SchemaList:
		list, _ := value.([]any)
		out := make([]any, len(list))
		for i, item := range list {
			out[i] = in.schema(item)
		}
		return out, len(out) > 0
	case SchemaMap:
		named, ok := value.(*object)
		out := &object{}
		for name, item := range named.all() {
			in.spend(len(name) + 4)
			if keyword != "properties" && ShapeOf(name) == Reference {
				continue
			}
			if keyword == "dependencies" && isNames(item) {
				in.spend(len(encode(item)))
				out.set(name, item)
			} else {
				out.set(name, in.schema(item))
			}
		}
		return out, ok
	}
	if list, ok := value.([]any); ok && (keyword == "required" || keyword == "type") {
		value = distinct(list)
	}
	if !validData(keyword, value) || find(value, hasReference) != nil {
		return nil, false
	}
	in.spend(len(encode(value)))
	return value, true
}

func hasReference(o *object) bool {
	return slices.ContainsFunc(o.keys, func(key string) bool { return ShapeOf(key) == Reference })
}

func (in *inliner) follow(reference string) any {
	value, err := in.resolve(reference)
	if err != nil && in.err == nil {
		in.err = fmt.Errorf("its input schema refers to %.100q, %w", reference, err)
	}
	target, ok := value.(*object)
	if !ok {
		return in.schema(value)
	}
	if recursive := slices.Contains(in.open, target); recursive || len(in.open) > in.maxDepth {
		stub := &object{}
		if kind, ok := in.keyword("type", target.get("type")); ok {
			stub.set("type", kind)
		}
		note := "Its schema is left out for its size."
		if recursive {
			note = "Recursive: it has the same form as a value that holds it."
		}
		in.spend(len(note) + 20)
		stub.set("description", note)
		return stub
	}
	in.open = append(in.open, target)
	defer func() { in.open = in.open[:len(in.open)-1] }()
	return in.schema(target)
}

// resolve follows a JSON pointer, an anchor or an $id, within this schema only: nothing is fetched.
func (in *inliner) resolve(reference string) (any, error) {
	missing := errors.New("which is not a part of it")
	base, fragment, _ := strings.Cut(reference, "#")
	if unescaped, err := url.PathUnescape(fragment); err == nil {
		fragment = unescaped
	}
	found := in.root
	if base != "" {
		found = find(found, func(o *object) bool { return o.get("$id") == base || o.get("$id") == base+"#" })
	}
	if found != nil && fragment != "" && fragment[0] != '/' {
		found = find(found, func(o *object) bool {
			return o.get("$anchor") == fragment || o.get("$dynamicAnchor") == fragment || o.get("$id") == "#"+fragment
		})
	}
	if found == nil {
		return nil, missing
	}
	var value any = found
	if !strings.HasPrefix(fragment, "/") {
		return value, nil
	}
	for step := range strings.SplitSeq(fragment[1:], "/") {
		parent, _ := value.(*object)
		list, _ := value.([]any)
		if i, err := strconv.Atoi(step); err == nil && i >= 0 && i < len(list) {
			value = list[i]
		} else if value = parent.get(pointerEscapes.Replace(step)); value == nil {
			return nil, missing
		}
	}
	return value, nil
}

var pointerEscapes = strings.NewReplacer("~1", "/", "~0", "~")

// modernise gives the forms of older drafts, and of OpenAPI, their present spelling.
func modernise(schema *object) *object {
	schema = schema.clone()
	if tuple, ok := schema.get("items").([]any); ok {
		schema.set("prefixItems", tuple)
		schema.set("items", schema.get("additionalItems"))
	}
	schema.remove("additionalItems")
	if kind, ok := schema.get("type").(string); ok {
		schema.set("type", strings.ToLower(kind))
	}
	for _, pair := range [][2]string{{"exclusiveMinimum", "minimum"}, {"exclusiveMaximum", "maximum"}} {
		if schema.get(pair[0]) == true {
			schema.set(pair[0], schema.get(pair[1]))
			schema.remove(pair[1])
		}
	}
	required := slices.Clone(schema.list("required"))
	for name, property := range schema.child("properties").all() {
		if property, _ := property.(*object); property.get("required") == true {
			required = append(required, name)
			schema.set("required", required)
		}
	}
	return schema
}

var (
	typeNames   = []any{"object", "array", "string", "number", "integer", "boolean", "null"}
	wholeNumber = regexp.MustCompile(`^\d+(\.0+)?$`)
)

// validData holds a keyword that has no schema in it to the rules of draft 2020-12.
func validData(keyword string, value any) bool {
	number, isNumber := value.(json.Number)
	switch keyword {
	case "type":
		names, ok := value.([]any)
		if !ok {
			names = []any{value}
		}
		return len(names) > 0 && !slices.ContainsFunc(names, func(name any) bool { return !slices.Contains(typeNames, name) })
	case "required":
		return isNames(value)
	case "dependentRequired":
		lists, ok := value.(*object)
		for _, names := range lists.all() {
			ok = ok && isNames(names)
		}
		return ok
	case "enum", "examples":
		return is[[]any](value)
	case "title", "description", "format", "pattern", "$comment", "contentEncoding", "contentMediaType":
		return is[string](value)
	case "uniqueItems", "deprecated", "readOnly", "writeOnly":
		return is[bool](value)
	case "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum":
		return isNumber
	case "multipleOf":
		n, _ := number.Float64()
		return n > 0
	case "minLength", "maxLength", "minItems", "maxItems", "minContains", "maxContains", "minProperties", "maxProperties":
		return wholeNumber.MatchString(string(number))
	}
	return true
}

func is[T any](value any) bool {
	_, ok := value.(T)
	return ok
}

// isNames reports whether value is a list of distinct strings.
func isNames(value any) bool {
	list, ok := value.([]any)
	return ok && len(distinct(list)) == len(list) && !slices.ContainsFunc(list, func(item any) bool { return !is[string](item) })
}

func distinct(list []any) []any {
	seen := map[string]bool{}
	return slices.DeleteFunc(slices.Clone(list), func(item any) bool {
		key := string(encode(item))
		repeated := seen[key]
		seen[key] = true
		return repeated
	})
}
