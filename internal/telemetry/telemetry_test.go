package telemetry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/grpc"

	"github.com/envworker/envworker/tools"
)

func serve(t *testing.T, source Source) (get func(path string) string) {
	source.State = func() State { return State{Capacity: 8, Awake: 3, Room: 5, Sessions: map[string]int{"frozen": 2}} }
	if source.Ready == nil {
		source.Ready = func() error { return nil }
	}
	server, err := Listen("127.0.0.1:0", source)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { server.Close() })
	return func(path string) string {
		response, err := http.Get("http://" + server.Addr().String() + path)
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		body, _ := io.ReadAll(response.Body)
		return fmt.Sprintf("%d %s", response.StatusCode, body)
	}
}

func call(name string, result tools.Result) {
	_, end := StartCall(context.Background(), "session-1", tools.Call{ID: "call-1", Name: name, Input: []byte(`"private"`)}, "data")
	end(result)
}

func TestMetrics(t *testing.T) {
	var asked atomic.Int32
	get := serve(t, Source{QueueDepth: func(context.Context) (int, error) { asked.Add(1); return 7, nil }})
	call("bash", tools.Text(""))
	call("bash", tools.Errorf(""))
	call("\xff", tools.Errorf(""))
	SandboxStarted("data", true, time.Millisecond)
	get("/metrics")
	page := get("/metrics")
	for _, line := range []string{
		"envworker_sessions_awake 3", "envworker_sessions_max 8", "envworker_sessions_room 5", `envworker_sessions{state="frozen"} 2`,
		"envworker_queue_depth 7", "envworker_ready 1", "envworker_calls_running 0",
		`envworker_calls_total{outcome="ok",profile="data",tool="bash"} 1`,
		`envworker_calls_total{outcome="error",profile="data",tool="other"} 1`,
		`envworker_call_duration_seconds_count{tool="bash"} 2`,
		`envworker_sandbox_start_duration_seconds_count{profile="data",start="warm"} 1`,
	} {
		if !strings.Contains(page, "\n"+line+"\n") {
			t.Errorf("no %s", line)
		}
	}
	if asked.Load() != 1 {
		t.Errorf("two scrapes asked for the queue's depth %d times", asked.Load())
	}
}

func TestWorkerThatIsAliveButNotReady(t *testing.T) {
	get := serve(t, Source{
		Ready:      func() error { return errors.New("draining") },
		QueueDepth: func(context.Context) (int, error) { return 0, errors.New("no answer") },
	})
	if got := get("/healthz") + get("/readyz"); got != "200 ok\n503 draining\n" {
		t.Errorf("got %q", got)
	}
	if page := get("/metrics"); strings.Contains(page, "envworker_queue_depth") || !strings.Contains(page, "envworker_ready 0") {
		t.Error("the page claims a queue depth, or readiness")
	}
}

func TestToolLabelsAreBounded(t *testing.T) {
	set, labels := nameSet{seen: map[string]bool{}}, map[string]bool{}
	for i := range 2 * maxToolLabels {
		labels[set.label(fmt.Sprint("tool", i))] = true
	}
	if len(labels) != maxToolLabels+1 || set.label("tool0") != "tool0" || set.label("bash") != "bash" {
		t.Errorf("%d labels, or a known one was lost", len(labels))
	}
}

type grpcCollector struct {
	collector.UnimplementedTraceServiceServer
	got chan string
}

func (c grpcCollector) Export(_ context.Context, request *collector.ExportTraceServiceRequest) (*collector.ExportTraceServiceResponse, error) {
	c.got <- request.String()
	return &collector.ExportTraceServiceResponse{}, nil
}

func TestTracesOverGRPC(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server, c := grpc.NewServer(), grpcCollector{got: make(chan string, 1)}
	collector.RegisterTraceServiceServer(server, c)
	go server.Serve(listener) //nolint:errcheck // it ends at Stop
	defer server.Stop()
	t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://"+listener.Addr().String())
	t.Setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
	t.Setenv("OTEL_SERVICE_NAME", "renamed")
	stop, err := StartTraces(t.Context(), slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	call("bash", tools.Errorf("private"))
	stop()
	select {
	case got := <-c.got:
		for _, text := range []string{"execute_tool bash", "session-1", "call-1", "renamed", "STATUS_CODE_ERROR"} {
			if !strings.Contains(got, text) || strings.Contains(got, "private") {
				t.Errorf("want %q and no input or result in %s", text, got)
			}
		}
	default:
		t.Error("stop sent nothing")
	}
}

func TestTraceVariables(t *testing.T) {
	const endpoint = "OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:1 "
	for variables, want := range map[string]string{
		"":                                     "off",
		endpoint:                               "on",
		endpoint + "OTEL_SDK_DISABLED=TRUE":    "off",
		endpoint + "OTEL_TRACES_EXPORTER=none": "off",
		"OTEL_TRACES_EXPORTER=OTLP":            "on",
		"OTEL_TRACES_EXPORTER=zipkin":          "otlp or none",
		"OTEL_EXPORTER_OTLP_ENDPOINT=localhost:4318":       "must be a URL",
		endpoint + "OTEL_EXPORTER_OTLP_PROTOCOL=http/json": "http/protobuf or grpc",
	} {
		t.Run(variables, func(t *testing.T) {
			for variable := range strings.FieldsSeq(variables) {
				name, value, _ := strings.Cut(variable, "=")
				t.Setenv(name, value)
			}
			got := "off"
			if exporter, err := newExporter(t.Context()); err != nil {
				got = err.Error()
			} else if exporter != nil {
				got = "on"
			}
			if got != want && (len(want) <= len("off") || !strings.Contains(got, want)) {
				t.Errorf("got %q, want %q", got, want)
			}
		})
	}
}
