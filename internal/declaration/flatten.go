package declaration

import "slices"

// A choice lists the properties that each alternative of a union requires.
type choice [][]any

type flattener struct {
	// optional holds the forms of each property that only some alternatives have. They describe it if nothing else does.
	optional object
}

// flatten merges a schema's unions into it. It returns nil if no object can match.
func (f *flattener) flatten(value any) (*object, []choice) {
	schema, _ := value.(*object)
	kind := schema.get("type")
	if value == false || value == (*object)(nil) || kind != nil && kind != "object" && !slices.Contains(schema.list("type"), "object") {
		return nil, nil
	}
	flat := schema.clone()
	flat.remove("allOf", "anyOf", "oneOf")
	var choices []choice
	for _, part := range schema.list("allOf") {
		part, inner := f.flatten(part)
		if part == nil {
			return nil, nil
		}
		flat, choices = intersect(flat, part), append(choices, inner...)
	}
	for _, union := range []string{"anyOf", "oneOf"} {
		var alternatives []*object
		for _, alternative := range schema.list(union) {
			if alternative, _ := f.flatten(alternative); alternative != nil {
				alternatives = append(alternatives, alternative)
			}
		}
		if len(alternatives) > 0 {
			united, required := f.unite(alternatives)
			if flat = intersect(flat, united); required != nil {
				choices = append(choices, required)
			}
		} else if schema.get(union) != nil {
			return nil, nil
		}
	}
	return flat, choices
}

// intersect returns a schema with the properties and requirements of both. For other keywords, a's value stands.
func intersect(a, b *object) *object {
	out := a.clone()
	for keyword, value := range b.all() {
		switch {
		case out.get(keyword) == nil:
			out.set(keyword, value)
		case keyword == "required":
			out.set(keyword, distinct(slices.Concat(a.list(keyword), b.list(keyword))))
		case keyword == "allOf":
			out.set(keyword, slices.Concat(a.list(keyword), b.list(keyword)))
		case keyword == "properties":
			properties := a.child(keyword).clone()
			for name, property := range b.child(keyword).all() {
				if first := properties.get(name); first == nil || first == true {
					properties.set(name, property)
				} else if second, ok := property.(*object); ok && first != false {
					properties.set(name, intersect(properties.child(name), second))
				}
			}
			out.set(keyword, properties)
		}
	}
	return out
}

// unite returns a schema with the properties that all the alternatives have, which requires what they all require.
func (f *flattener) unite(alternatives []*object) (*object, choice) {
	if len(alternatives) == 1 {
		return alternatives[0], nil
	}
	forms := &object{}
	count := map[any]int{}
	for _, alternative := range alternatives {
		for name, property := range alternative.child("properties").all() {
			forms.set(name, append(forms.list(name), property))
		}
		for _, name := range alternative.list("required") {
			count[name]++
		}
	}
	properties := &object{}
	for name := range forms.all() {
		if len(forms.list(name)) == len(alternatives) {
			properties.set(name, either(forms.list(name)))
		} else {
			f.optional.set(name, append(f.optional.list(name), forms.list(name)...))
		}
	}
	united := &object{}
	united.set("properties", properties)
	common := slices.DeleteFunc(slices.Clone(alternatives[0].list("required")), func(name any) bool { return count[name] < len(alternatives) })
	if len(common) > 0 {
		united.set("required", common)
	}
	var required choice
	for _, alternative := range alternatives {
		if len(alternative.list("required")) == len(common) {
			return united, nil // what is common is enough
		}
		required = append(required, alternative.list("required"))
	}
	return united, required
}

func either(forms []any) any {
	if forms = distinct(forms); len(forms) == 1 {
		return forms[0]
	}
	union := &object{}
	union.set("anyOf", forms)
	return union
}
