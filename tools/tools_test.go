package tools

import (
	"encoding/json"
	"strings"
	"testing"
)

func TestTextIsValidAndNeverBlank(t *testing.T) {
	for text, want := range map[string]string{"": NoOutput, "\t \n": NoOutput, "a\xff\xfeb\x00": "a��b�", "é\n": "é\n"} {
		if got := Text(text).Text(); got != want {
			t.Errorf("Text(%q) = %q, want %q", text, got, want)
		}
	}
}

func TestNotesComeFirst(t *testing.T) {
	if got := Errorf("[exit code 1]").WithNotes("a", "b").Text(); got != "[a]\n[b]\n[exit code 1]" {
		t.Errorf("got %q", got)
	}
	image := Result{Content: []Block{MediaBlock("image/png", []byte{1})}}.WithNotes("a")
	if len(image.Content) != 2 || image.Content[0].Text != "[a]" || image.Content[1].Type != "image" {
		t.Errorf("got %+v", image)
	}
}

func TestDecodeNamesTheField(t *testing.T) {
	type input struct {
		Path  string `json:"path"`
		Range []int  `json:"range"`
	}
	for raw, want := range map[string]string{
		``:                           "path is required",
		`{"path":null}`:              "path is required",
		`{"path":1}`:                 "path needs a string, not a number",
		`{"path":{}}`:                "path needs a string, not an object",
		`{"path":true}`:              "path needs a string, not true",
		`{"PATH":"a"}`:               "path is required",
		`{"path":"a","path":"b"}`:    "path is given twice",
		`{"path":"a","range":[1.5]}`: "range.0 needs an integer, not 1.5",
		`{"path":`:                   "not valid JSON",
		`{"path":"a","range":["1"]}`: "range.0 needs an integer, not a string",
		`[]`:                         "must be a JSON object",
	} {
		if _, err := Decode[input](json.RawMessage(raw), "path"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", raw, err, want)
		}
	}
	if got, err := Decode[input](json.RawMessage(`{"path":"\ud800","Path":"x","range":[1]}`), "path"); err != nil || got.Path != "\ufffd" || len(got.Range) != 1 {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestCheckID(t *testing.T) {
	for id, valid := range map[string]bool{"sevt_01-A": true, "": false, "../x": false, "a.b": false, "é": false, strings.Repeat("a", 129): false} {
		if err := CheckID("call ID", id); (err == nil) != valid {
			t.Errorf("%q: %v", id, err)
		}
	}
}

func TestDefinitionsAreJSON(t *testing.T) {
	for _, tool := range Sandboxed() {
		if !json.Valid(tool.InputSchema) || !IsSandboxed(tool.Name) {
			t.Errorf("%s is malformed or not listed", tool.Name)
		}
	}
}
