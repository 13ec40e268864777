package declaration

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"pgregory.net/rapid"

	"github.com/envworker/envworker/tools"
)

func TestRewrite(t *testing.T) {
	const root = `{"type":"object","properties":`
	const recursive = `{"type":"object","additionalProperties":false,"properties":{"n":{"$ref":"#/DEFS/N"}},"DEFS":{"N":{"type":"object","properties":{"next":{"$ref":"#/DEFS/N"}}}}}`
	const cut = root + `{"n":{"type":"object","properties":{"next":{"type":"object","description":"Recursive: it has the same form as a value that holds it."}}}},"additionalProperties":false}`
	for _, c := range [][2]string{
		{``, root + `{}}`},
		{`{"$schema":"http://json-schema.org/draft-07/schema#","type":["object","null"],"required":null,"properties":null}`, root + `{}}`},
		{root + `{"z":{"const":1234567890123456789},"a":{"x-own":1}}}`, root + `{"z":{"const":1234567890123456789},"a":{"x-own":1}}}`},
		{strings.ReplaceAll(recursive, "DEFS", "definitions"), cut},
		{strings.ReplaceAll(recursive, "DEFS", "$defs"), cut},
		{`{"$ref":"#/$defs/a~1b%20c","$defs":{"a/b c":{"properties":{"x":{}},"required":["x"]}}}`, root + `{"x":{}},"required":["x"]}`},
		{root + `{"a":{"$ref":"#n","description":"mine"}},"$defs":{"N":{"$anchor":"n","type":"number","description":"theirs"}}}`,
			root + `{"a":{"description":"mine","type":"number"}}}`},
		{root + `{"a":{"type":"null"},"b":{"$ref":"#/properties/a"}}}`, root + `{"a":{"type":"null"},"b":{"type":"null"}}}`},
		{root + `{"a":{"type":"string"}},"oneOf":[{"required":["a"]},{"required":["b","c"]}]}`, root + `{"a":{"type":"string"}}} Give a; or b and c.`},
		{`{"anyOf":[{"properties":{"k":{"const":1},"a":{}},"required":["k"],"additionalProperties":false},{"properties":{"k":{"const":2}},"required":["k"]},{"type":"null"}]}`,
			root + `{"k":{"anyOf":[{"const":1},{"const":2}]},"a":{}},"required":["k"]}`},
		{root + `{"k":{}},"anyOf":[{"properties":{"k":{"const":1}}},{"required":["k"]}]}`, root + `{"k":{}}}`},
		{`{"allOf":[{"properties":{"a":{"minimum":1}},"required":["a"]},{"properties":{"a":{"maximum":2},"b":true},"required":["b"]}]}`,
			root + `{"a":{"minimum":1,"maximum":2},"b":{}},"required":["a","b"]}`},
		{root + `{"$filter":{},"ids[]":{},"ids":{}},"required":["$filter"]}`, root + `{"filter":{},"ids___` + Digest("idsids[]") + `":{},"ids":{}},"required":["filter"]}`},
		{root + `{"名前":{"type":"STRING"}}}`, root + `{"___` + Digest("名前") + `":{"type":"string","title":"名前"}}}`},
		{root + `{"q":{"properties":{"$ref":{"type":"string"}},"default":{"$ref":"x"}}}}`,
			root + `{"q":{"properties":{},"patternProperties":{"^\\$ref$":{"type":"string"}}}}}`},
		{root + `{"a":{"type":"any","required":true,"minimum":0,"exclusiveMinimum":true,"items":[{}],"additionalItems":false}}}`,
			root + `{"a":{"exclusiveMinimum":0,"items":false,"prefixItems":[{}]}},"required":["a"]}`},
		{root + `{"a":{"$ref":"#/$defs/missing"}}}`, `its input schema refers to "#/$defs/missing", which is not a part of it`},
		{`{"anyOf":[{"type":"string"}]}`, "its input schema does not describe an object"},
		{`[]`, "its input schema is not a JSON object"},
		{strings.Repeat(`{"not":`, 300), "its input schema cannot be read: it is nested over 200 deep"},
		{`{"description":"` + strings.Repeat("x", maxSchemaBytes) + `"}`, "its input schema is over 128 KiB"},
	} {
		rewritten, err := Rewrite([]byte(c[0]))
		got := strings.TrimSpace(string(rewritten.Schema) + " " + rewritten.Note)
		if err != nil {
			got = err.Error()
		}
		if got != c[1] {
			t.Errorf("%.300s\n got %s\nwant %s", c[0], got, c[1])
		}
	}
}

func TestReferencesThatMultiplyAreCutShort(t *testing.T) {
	definitions := []string{`"d40":{}`}
	for i := range 40 {
		definitions = append(definitions, fmt.Sprintf(`"d%d":{"properties":{"a":{"$ref":"#/$defs/d%d"},"b":{"$ref":"#/$defs/d%[2]d"}}}`, i, i+1))
	}
	rewritten, err := Rewrite([]byte(`{"$ref":"#/$defs/d0","$defs":{` + strings.Join(definitions, ",") + `}}`))
	if err != nil || len(rewritten.Schema) > maxSchemaBytes || !bytes.Contains(rewritten.Schema, []byte("left out for its size")) {
		t.Errorf("got %d bytes, %v", len(rewritten.Schema), err)
	}
}

type fields = map[string]any

var propertyNames = rapid.SampledFrom([]string{"a", "b", "c[]", "c{}", "$ref", "", "é", "type", strings.Repeat("n", 65)})

func anyValue(t *rapid.T) any {
	return rapid.SampledFrom([]any{nil, true, false, 0, -1, 1.5, "", "a", "object", []any{}, []any{"a", "a"}, []any{1}, fields{}, fields{"$ref": "#"}}).Draw(t, "value")
}

// drawSchema makes valid schemas that only ever narrow what they allow or, if wild, anything like a schema.
func drawSchema(t *rapid.T, depth int, wild bool) any {
	schema := fields{}
	child := func() any { return drawSchema(t, depth-1, wild) }
	keywords := []string{"type", "required", "$ref", "minimum"}
	if depth > 0 {
		keywords = append(keywords, "properties", "properties", "properties", "anyOf", "allOf", "items")
	}
	if wild && depth > 0 {
		keywords = append(keywords, strings.Fields("oneOf not if then additionalProperties additionalItems prefixItems patternProperties dependencies "+
			"dependentRequired $dynamicRef $id $anchor $schema enum default examples description exclusiveMinimum minLength multipleOf uniqueItems x-own")...)
	}
	for _, keyword := range rapid.SliceOfN(rapid.SampledFrom(keywords), 0, 4).Draw(t, "keywords") {
		switch shape := ShapeOf(keyword); {
		case wild && rapid.IntRange(0, 5).Draw(t, "odd") == 5:
			schema[keyword] = anyValue(t)
		case keyword == "type":
			schema[keyword] = rapid.SampledFrom([]any{"object", "object", "string", []any{"object", "number"}}).Draw(t, "type")
		case keyword == "required":
			schema[keyword] = []any{propertyNames.Draw(t, "name")}
		case keyword == "minimum":
			schema[keyword] = 1
		case shape == Reference:
			schema[keyword] = rapid.SampledFrom([]string{"#/$defs/A", "#/$defs/B", "#"}).Draw(t, "target")
		case shape == Schema:
			schema[keyword] = child()
		case shape == SchemaList:
			schema[keyword] = []any{child(), child()}
		case keyword == "patternProperties":
			schema[keyword] = fields{"^a": child()}
		case shape == SchemaMap:
			schema[keyword] = fields{propertyNames.Draw(t, "name"): child(), propertyNames.Draw(t, "name"): child()}
		default:
			schema[keyword] = anyValue(t)
		}
	}
	return schema
}

func drawRoot(t *rapid.T, wild bool) []byte {
	root := drawSchema(t, 3, wild).(fields)
	root["$defs"] = fields{"A": drawSchema(t, 2, wild), "B": drawSchema(t, 2, wild)}
	data, _ := json.Marshal(root)
	return data
}

// compile holds a schema to draft 2020-12, with an independent validator.
func compile(schema []byte) (*jsonschema.Schema, error) {
	document, err := jsonschema.UnmarshalJSON(bytes.NewReader(schema))
	if err != nil {
		return nil, err
	}
	compiler := jsonschema.NewCompiler()
	compiler.DefaultDraft(jsonschema.Draft2020)
	if err := compiler.AddResource("mem:///schema", document); err != nil {
		return nil, err
	}
	return compiler.Compile("mem:///schema")
}

func TestAnySchemaEndsUpAcceptableOrSkipped(t *testing.T) {
	var kept, skipped int
	rapid.Check(t, func(t *rapid.T) {
		for range 5 {
			original := drawRoot(t, true)
			rewritten, err := Rewrite(original)
			if err != nil {
				skipped++
				continue
			}
			kept++
			_, err = compile(rewritten.Schema)
			problems := Check(tools.Definition{Name: "t", Description: "d", InputSchema: rewritten.Schema})
			if err != nil || problems != nil || bytes.Contains(rewritten.Schema, []byte(`"$ref":`)) {
				t.Fatalf("%s\nbecame %s\n%v %v", original, rewritten.Schema, problems, err)
			}
		}
	})
	if kept < skipped {
		t.Errorf("%d were skipped and only %d kept", skipped, kept)
	}
}

func TestWhatTheServerTakesIsStillAllowedAndRestored(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		original := drawRoot(t, false)
		before, err := compile(original)
		rewritten, skipped := Rewrite(original)
		if err != nil {
			t.Fatal(err)
		}
		input := fields{}
		for _, name := range rapid.SliceOfN(propertyNames, 0, 3).Draw(t, "names") {
			// One that only an alternative declares is held to that form, though another alternative lets it be anything.
			if before.Properties[name] != nil || !bytes.Contains(original, []byte("anyOf")) {
				input[name] = anyValue(t)
			}
		}
		if before.Validate(input) != nil {
			return
		} else if skipped != nil {
			t.Fatalf("%s takes %v, but: %v", original, input, skipped)
		}
		sent := fields{}
		for name, value := range input {
			for renamed, was := range rewritten.Renamed {
				if was == name {
					name = renamed
					break
				}
			}
			sent[name] = value
		}
		after, err := compile(rewritten.Schema)
		if err == nil {
			err = after.Validate(sent)
		}
		if err != nil {
			t.Fatalf("%s\nbecame %s\n%v: %v", original, rewritten.Schema, sent, err)
		}
		want, _ := json.Marshal(input)
		encoded, _ := json.Marshal(sent)
		if restored, _ := rewritten.Restore(encoded); !bytes.Equal(restored, want) {
			t.Fatalf("%s was restored as %s, not %s", encoded, restored, want)
		}
	})
}

func TestAnInputThatGivesAFieldTwiceIsRefused(t *testing.T) {
	for _, rewritten := range []Rewritten{{}, {Renamed: map[string]string{"a_b": "a b"}}} {
		for input, want := range map[string]string{`{"id":1,"id":2}`: "id is given twice", `{"to":[{"id":1,"id":2}]}`: "to.0.id is given twice"} {
			if restored, err := rewritten.Restore(json.RawMessage(input)); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%s: got %s, %v", input, restored, err)
			}
		}
	}
}

func TestCompare(t *testing.T) {
	offered := []tools.Definition{{Name: "t", Description: "d", InputSchema: []byte(`{"type":"object","properties":{},"minProperties":1}`)}}
	for _, c := range []struct {
		name, description, schema string
		want                      Drift
	}{
		{"t", "d", `{"minProperties":1.0, "required":null, "type":"object"}`, Current},
		{"t", "old", `{"minProperties":1,"type":"object"}`, StaleDescription},
		{"t", "d", `{"type":"object"}`, StaleSchema},
		{"t", "d", ``, StaleSchema},
		{"u", "d", `{}`, Gone},
	} {
		if got := Compare(tools.Definition{Name: c.name, Description: c.description, InputSchema: []byte(c.schema)}, offered); got != c.want {
			t.Errorf("%v: got %q", c, got)
		}
	}
}
