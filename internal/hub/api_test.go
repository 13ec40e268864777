package hub_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/envworker/envworker/tools"
)

func TestTheShapeOfEachAnswer(t *testing.T) {
	t.Parallel()
	f := newFixture(t, newConfig())
	for _, step := range [][3]string{
		{"GET /healthz", "", `200 {"status":"ok"}`},
		{"GET /v1/workers", "", `200 {"workers":[{"id":"` + f.worker.ID() + `","name":"w"`},
		{"GET /v1/sessions", "", `200 {"sessions":[{"id":"` + f.session.ID + `","state":"running"`},
		{"POST /v1/sessions", "", `200 {"id":"s_` + f.worker.ID()},
		{"POST /v1/sessions", "\ufeff{\r\n\"tools\": null, \"metadata\": {\"team\": \"a\"}}\r\n", `200 {"id":"s_`},
		{"GET /v1/sessions", "", `"metadata":{"team":"a"}`},
		{"GET $S/tools", "", `200 {"tools":[{"name":"echo","description":"Does echo","input_schema":{"type":"object"`},
		{"PUT $S/tools", `{"tools":["big"]}`, `200 {"tools":[{"name":"big"`},
		{"POST $S/calls", `{"id":"a","name":"echo","input":[9007199254740993123,"<é>"]}`,
			`200 {"id":"a","content":[{"type":"text","text":"[9007199254740993123,\"<é>\"]"}],"is_error":false}`},
		{"POST $S/calls", `{"id":"a","name":"echo","input":"again"}`, "9007199254740993123"},
		{"POST $S/calls", `{"name":"media"}`, `{"type":"image","source":{"type":"base64","media_type":"image/png","data":"cG5n"}}`},
		{"POST $S/calls/a/cancel", "", `200 {"cancelled":false}`},
		{"GET $S/held", "", `200 {"calls":[]}`},
		{"DELETE $S", "", `200 {"id":"` + f.session.ID + `"}`},
		{"DELETE $S", "", `404 {"error":{"type":"not_found_error"`},
	} {
		want(t, f.ask(step[0], step[1]), step[2])
	}
}

func TestBadRequestsGetAClearErrorAndHarmNoCall(t *testing.T) {
	t.Parallel()
	f := newFixture(t, newConfig())
	outcome := f.start("bystander", "wait")
	const invalid, notFound = `400 {"error":{"type":"invalid_request_error"`, `404 {"error":{"type":"not_found_error"`
	for _, step := range [][4]string{
		{"POST $S/calls", `{"name":`, invalid, "not valid JSON"},
		{"POST $S/calls", `{"name":"echo","input":{"a":}}`, invalid, "not valid JSON"},
		{"POST $S/calls", `{"name":"echo"} {}`, invalid, "after"},
		{"POST $S/calls", "{\"name\":\"echo\",\"input\":\"caf\xe9\"}", invalid, "not UTF-8"},
		{"POST $S/calls", `["echo"]`, invalid, "must be a JSON object"},
		{"POST $S/calls", `{"name":7}`, invalid, "name needs a string, not a number"},
		{"POST $S/calls", `{"name":"echo","input":{"a":1,"a":2}}`, invalid, "input.a is given twice"},
		{"POST $S/calls/x/confirm", `{"allow":false,"Allow":true}`, invalid, "unknown field"},
		{"POST $S/calls", `{"name":"echo","arguments":{}}`, invalid, "arguments"},
		{"POST $S/calls", `{}`, invalid, "name is required"},
		{"POST $S/calls", `{"id":"../x","name":"echo"}`, invalid, "call ID"},
		{"POST $S/calls", `{"name":"echo","input":"` + strings.Repeat("x", tools.MaxMessageBytes) + `"}`, "413", "limit of 32 MiB"},
		{"POST /v1/sessions", `{"tool":[]}`, invalid, `unknown field \"tool\"`},
		{"POST /v1/sessions", `{"metadata":{"n":1}}`, invalid, "metadata"},
		{"POST /v1/sessions", `{"tools":7}`, invalid, "not a list"},
		{"PUT $S/tools", `{}`, invalid, "tools is required"},
		{"PUT $S/tools", `{"tools":[]}`, `409 {"error":{"type":"conflict_error"`, "busy"},
		{"POST $S/calls/x/confirm", `{}`, invalid, "allow is required"},
		{"POST $S/calls/x/confirm", `{"allow":"yes"}`, invalid, "true or false"},
		{"POST $S/calls/x/confirm", `{"allow":true}`, notFound, "not held"},
		{"GET /v1/sessions/nothing/tools", "", notFound, "no session nothing"},
		{fmt.Sprintf("GET /v1/sessions/s_%s_%026d/tools", f.worker.ID(), 0), "", notFound, "no session"},
		{"GET /v1/sessions/..%2Fx/tools", "", invalid, "is not valid"},
		{"GET /v1/sessions/x/../" + f.session.ID + "/tools", "", invalid, "is not valid"},
		{"POST /v1/sessions//calls", "", invalid, "empty"},
		{"GET /", "", notFound, "/v1/sessions"},
		{"GET $S/calls", "", "405", "takes POST"},
	} {
		want(t, f.ask(step[0], step[1]), step[2], step[3])
	}
	f.worker.Finish("bystander", tools.Text("unharmed"))
	want(t, <-outcome, "unharmed")
}

func TestConfirmAndCancel(t *testing.T) {
	t.Parallel()
	f := newFixture(t, newConfig())
	allowed := f.start("allowed", "ask")
	want(t, f.ask("GET $S/held", ""), `200 {"calls":[{"id":"allowed","name":"ask","input":{}}]}`)
	denied, cancelled := f.start("denied", "ask"), f.start("cancelled", "wait")
	must(t, f.session.Confirm(t.Context(), "allowed", true, ""))
	must(t, f.session.Confirm(t.Context(), "denied", false, "not\ntoday"))
	want(t, f.ask("POST $S/calls/cancelled/cancel", ""), `200 {"cancelled":true}`)
	want(t, <-allowed, "allowed")
	want(t, <-denied, "denied: not\ntoday")
	want(t, <-cancelled, "cancelled")
}

func TestAnIdempotencyKeyMakesOneSession(t *testing.T) {
	t.Parallel()
	config := newConfig()
	config.APITokens = append(config.APITokens, "other")
	f := newFixture(t, config)
	create := func(token, key string) string {
		return f.askWith(http.Header{"Authorization": {"Bearer " + token}, "Idempotency-Key": {key}}, "POST /v1/sessions", "")
	}
	first := create(apiToken, "job-1")
	want(t, first, "200", create(apiToken, "job-1"))
	if create(apiToken, "job-2") == first || create("other", "job-1") == first {
		t.Error("another key, or another token, gave the same session")
	}
}

func TestAnAbsentWorkerIs503(t *testing.T) {
	t.Parallel()
	config := newConfig()
	config.Link.Wait = 50 * time.Millisecond
	f := newFixture(t, config)
	f.stopWorker()
	for _, request := range []string{"POST $S/calls", "GET $S/tools", "DELETE $S"} {
		want(t, f.ask(request, `{"name":"echo"}`), `503 {"error":{"type":"unavailable_error"`, "is not connected")
	}
	want(t, f.ask("POST /v1/sessions", ""), "503", "no worker is connected")
}

func TestARestartLosesNoSessionAndNoCall(t *testing.T) {
	t.Parallel()
	f := newFixture(t, newConfig())
	patient, plain := f.start("patient", "wait"), make(chan string)
	go func() { plain <- f.ask("POST $S/calls", `{"id":"plain","name":"wait"}`) }()
	f.until("plain")
	f.stopHub()
	want(t, <-plain, "503", "send the request again")
	f.worker.Finish("plain", tools.Text("done while away"))
	f.startHub()
	f.worker.Finish("patient", tools.Text("done afterwards"))
	want(t, <-patient, "done afterwards")
	want(t, f.ask("POST $S/calls", `{"id":"plain","name":"wait"}`), "done while away")
	if f.worker.Runs("patient") != 1 || f.worker.Runs("plain") != 1 {
		t.Error("a call ran twice")
	}
}

// BenchmarkCall times what the hub and the link add to a call, from an HTTP client to a worker that does nothing.
func BenchmarkCall(b *testing.B) {
	line := `\tif err := run(\"a line of é source\"); err != nil {\n`
	for name, call := range map[string]string{
		"trivial":     `{"name":"echo","input":{"command":"true"}}`,
		"result-100k": `{"id":"same","name":"echo","input":"` + strings.Repeat(line, 100_000/len(line)) + `"}`,
		"result-5M":   `{"id":"same","name":"big","input":5000000}`,
		"input-1M":    `{"name":"media","input":"` + strings.Repeat(line, 1_000_000/len(line)) + `"}`,
	} {
		b.Run(name, func(b *testing.B) {
			f := newFixture(b, newConfig())
			if f.ask("POST $S/calls", call); strings.HasPrefix(name, "result") {
				call = `{"id":"same","name":"echo"}` // the stored result
			}
			b.ReportAllocs()
			for b.Loop() {
				if got := f.ask("POST $S/calls", call); !strings.HasPrefix(got, "200") {
					b.Fatal(got)
				}
			}
		})
	}
}
