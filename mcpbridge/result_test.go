package mcpbridge

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"image"
	"image/png"
	"strings"
	"testing"

	"github.com/envworker/envworker/tools"
)

func TestEveryKindOfContent(t *testing.T) {
	t.Parallel()
	var picture bytes.Buffer
	must(t, png.Encode(&picture, image.NewGray(image.Rect(0, 0, 2, 2))))
	b64 := func(data string) string { return base64.StdEncoding.EncodeToString([]byte(data)) }
	content := func(items ...string) string { return `{"content":[` + strings.Join(items, ",") + `]}` }
	img := fmt.Sprintf(`{"type":"image","mimeType":"image/jpeg","data":%q}`, b64(picture.String()))
	blob := func(uri, data string) string {
		return fmt.Sprintf(`{"type":"resource","resource":{"uri":%q,"blob":%q}}`, uri, b64(data))
	}
	for _, c := range [][2]string{
		{`{"content":[],"structuredContent":{"n":1}}`, `{"n":1}`},
		{`{"structuredContent":{}}`, `{}`},
		{`{"content":[{"type":"text","text":"Found it."}],"structuredContent":{"id":77}}`, `Found it.|{"id":77}`},
		{`{"content":[{"type":"text","text":"{\n \"a\": \"x\\ny\"\n}"}],"structuredContent":{"a":"x\ny"}}`, "{\n \"a\": \"x\\ny\"\n}"},
		{`{"content":[{"type":"text","text":"one\ntwo"}],"structuredContent":{"result":"one\ntwo"}}`, "one\ntwo"},
		{`{"content":[{"type":"text","text":"Read it."}],"structuredContent":{"body":"<p>é</p>"}}`, `Read it.|{"body":"<p>é</p>"}`},
		{`{"content":[{"type":"text","text":"Title"}],"structuredContent":{"body":"Title\nand more"}}`, `Title|{"body":"Title\nand more"}`},
		{`{"content":[{"type":"text","text":"Found 12 rows"}],"structuredContent":{"pages":2}}`, `Found 12 rows|{"pages":2}`},
		{content(`{"type":"resource_link","uri":"demo://r","name":"r","description":"A thing."}`), "[resource link: r, demo://r] A thing."},
		{`{"content":[{"type":"text","text":""}],"isError":true}`, "error: The tool failed, and gave no reason."},
		{content(`{"type":"text","text":" \n"}`), tools.NoOutput},
		{`{}`, tools.NoOutput},
		{`null`, tools.NoOutput},
		{`{"toolResult":"old style"}`, `{"toolResult":"old style"}`},
		{`{"content":"not a list","isError":true}`, `error: {"content":"not a list","isError":true}`},
		{content(`{"type":"text","text":"a"}`, `{"type":"video","url":"v"}`, `{"type":"text","text":7}`), `a|{"type":"video","url":"v"}|{"type":"text","text":7}`},
		{content(`{"type":"text","text":"a\u0000b\ud800"}`), "a\ufffdb\ufffd"},
		{content(`{"type":"text","text":"before"}`, img, `{"type":"text","text":"after"}`), "before|<image/png>|after"},
		{content(`{"type":"image","data":"data:image/png;base64,` + base64.RawURLEncoding.EncodeToString(picture.Bytes()) + `"}`), "<image/png>"},
		{content(`{"type":"image","mimeType":"image/png","data":"!"}`), "[image: image/png; left out, as it is not valid base64]"},
		{content(`{"type":"image","mimeType":"image/svg+xml","data":"` + b64("<svg/>") + `"}`), "[image: image/svg+xml]\n<svg/>"},
		{content(`{"type":"resource","resource":{"uri":"file:///a","mimeType":"text/plain","text":"body"}}`), "[resource: file:///a, text/plain]\nbody"},
		{content(blob("demo://t", "text")), "[resource: demo://t]\ntext"},
		{content(blob("demo://p", picture.String())), "[resource: demo://p]|<image/png>"},
		{content(blob("demo://a.zip", "PK\x00"), `{"type":"audio","mimeType":"audio/../wav","data":"AAAA"}`),
			"[resource: demo://a.zip, 3 bytes; saved to: /out/c.1.zip ]|[audio: audio/../wav, 3 bytes; saved to: /out/c.2.___wav ]"},
		{content(strings.Repeat(img+",", maxMedia) + img),
			strings.Repeat("<image/png>|", maxMedia) + fmt.Sprintf("[image: image/jpeg, %d bytes; not shown: a result shows no more images or documents; saved to: /out/c.1.jpeg ]", picture.Len())},
	} {
		result := parseReply(json.RawMessage(c[0])).result("c", Caller{Save: func(name string, _ []byte) (string, error) { return "/out/" + name, nil }})
		var parts []string
		for _, block := range result.Content {
			if block.Source != nil {
				block.Text = "<" + block.Source.MediaType + ">"
			}
			parts = append(parts, block.Text)
		}
		equal(t, map[bool]string{true: "error: "}[result.IsError]+strings.Join(parts, "|"), c[1])
	}
}
