package config

import (
	"encoding"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"go.yaml.in/yaml/v4"
)

// A checker is a section that has rules beyond its types. It is checked once its keys are read, and its error is
// reported at the section's position.
type checker interface{ check() error }

// A nodeReader reads itself from a node that can take more than one shape.
type nodeReader interface {
	readNode(d *decoder, node *yaml.Node, key string)
}

// decoder fills structs from YAML and collects every problem, each with its position. Structs and maps are merged
// into what is there already, which is how defaults and profiles work. Lists are replaced.
type decoder struct {
	file     string
	problems []string
	secrets  []Secret
}

func (d *decoder) position(node *yaml.Node, key string) string {
	return strings.TrimSuffix(fmt.Sprintf("%s:%d:%d: %s", d.file, node.Line, node.Column, key), ": ")
}

func (d *decoder) failf(node *yaml.Node, key, format string, args ...any) {
	problem := d.position(node, key) + ": " + fmt.Sprintf(format, args...)
	if !slices.Contains(d.problems, problem) {
		d.problems = append(d.problems, problem)
	}
}

func (d *decoder) decode(node *yaml.Node, key string, into reflect.Value) {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	if node.ShortTag() == "!!null" {
		return
	}
	if into.Kind() == reflect.Pointer {
		if into.IsNil() {
			into.Set(reflect.New(into.Type().Elem()))
		}
		into = into.Elem()
	}
	before := len(d.problems)
	switch target := into.Addr().Interface().(type) {
	case *yaml.Node:
		*target = *node
	case nodeReader:
		target.readNode(d, node, key)
	case encoding.TextUnmarshaler:
		if !d.is(yaml.ScalarNode, node, key) {
			return
		}
		if err := target.UnmarshalText([]byte(node.Value)); err != nil {
			d.failf(node, key, "%v", err)
		}
	default:
		d.decodeByKind(node, key, into)
	}
	if section, ok := into.Addr().Interface().(checker); ok && len(d.problems) == before {
		if err := section.check(); err != nil {
			d.failf(node, key, "%v", err)
		}
	}
}

func (d *decoder) decodeByKind(node *yaml.Node, key string, into reflect.Value) {
	switch into.Kind() {
	case reflect.Struct:
		d.decodeStruct(node, key, into)
	case reflect.Map:
		if into.IsNil() {
			into.Set(reflect.MakeMap(into.Type()))
		}
		d.eachPair(node, key, func(name, value *yaml.Node, key string) {
			index, element := reflect.New(into.Type().Key()).Elem(), reflect.New(into.Type().Elem()).Elem()
			d.decode(name, key, index)
			d.decode(value, key, element)
			into.SetMapIndex(index, element)
		})
	case reflect.Slice:
		if d.is(yaml.SequenceNode, node, key) {
			into.Set(reflect.MakeSlice(into.Type(), len(node.Content), len(node.Content)))
			for i, item := range node.Content {
				if item.ShortTag() == "!!null" {
					d.failf(item, key, "an item is empty; fill it in or remove it")
				}
				d.decode(item, fmt.Sprintf("%s[%d]", key, i), into.Index(i))
			}
		}
	case reflect.String:
		if d.is(yaml.ScalarNode, node, key) {
			into.SetString(node.Value)
		}
	default:
		want := "a number"
		if into.Kind() == reflect.Bool {
			want = "true or false"
		} else if into.CanInt() {
			want = "a whole number"
		}
		if d.is(yaml.ScalarNode, node, key) && (node.Decode(into.Addr().Interface()) != nil || into.CanInt() && node.ShortTag() != "!!int") {
			d.failf(node, key, "%q is not %s", node.Value, want)
		}
	}
}

func (d *decoder) decodeStruct(node *yaml.Node, key string, into reflect.Value) {
	fields := keysOf(into.Type())
	d.eachPair(node, key, func(name, value *yaml.Node, key string) {
		if field, ok := fields[name.Value]; ok {
			d.decode(value, key, into.FieldByIndex(field.Index))
			return
		}
		known := slices.Sorted(maps.Keys(fields))
		for _, candidate := range known {
			if levenshtein.ComputeDistance(strings.ToLower(name.Value), candidate) <= 1+len(candidate)/5 {
				d.failf(name, key, "unknown key (did you mean %s?)", candidate)
				return
			}
		}
		d.failf(name, key, "unknown key (the keys here are %s)", strings.Join(known, ", "))
	})
}

// keysOf maps the keys of a section to its fields, those of embedded structs included.
func keysOf(section reflect.Type) map[string]reflect.StructField {
	fields := map[string]reflect.StructField{}
	for _, field := range reflect.VisibleFields(section) {
		if name := field.Tag.Get("yaml"); name != "" {
			fields[name] = field
		}
	}
	return fields
}

// eachPair visits a mapping's entries. Those merged in with << come first, so that the others override them.
func (d *decoder) eachPair(node *yaml.Node, key string, visit func(name, value *yaml.Node, key string)) {
	if !d.is(yaml.MappingNode, node, key) {
		return
	}
	for pair := range slices.Chunk(node.Content, 2) {
		if pair[0].ShortTag() != "!!merge" {
			continue
		}
		// An alias of this mapping, or of one around it, would lead back here.
		if from := pair[1].Alias; from == nil || from == node || encloses(from, node) {
			d.failf(pair[1], key, "<< needs one alias of another mapping, such as *common")
		} else {
			d.eachPair(from, key, visit)
		}
	}
	seen := map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		name, inner := pair[0], strings.TrimPrefix(key+"."+pair[0].Value, ".")
		if line, twice := seen[name.Value]; twice {
			d.failf(name, inner, "already set on line %d; keep one", line)
		} else if name.ShortTag() != "!!merge" {
			seen[name.Value] = name.Line
			visit(name, pair[1], inner)
		}
	}
}

func encloses(outer, inner *yaml.Node) bool {
	return slices.ContainsFunc(outer.Content, func(child *yaml.Node) bool { return child == inner || encloses(child, inner) })
}

func (d *decoder) is(kind yaml.Kind, node *yaml.Node, key string) bool {
	if node.Kind != kind {
		d.failf(node, key, "expected %s", map[yaml.Kind]string{
			yaml.ScalarNode:   "a single value",
			yaml.SequenceNode: "a list, such as [a, b]",
			yaml.MappingNode:  "keys and values, such as {key: value}",
		}[kind])
	}
	return node.Kind == kind
}
