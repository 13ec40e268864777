package telemetry

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/envworker/envworker/internal/version"
)

const flushTimeout = 3 * time.Second

type tracer struct{ trace.Tracer }

var activeTracer atomic.Pointer[tracer]

// StartTraces exports a span for each call, if the standard OTEL_* variables ask for it. stop sends those that wait.
func StartTraces(ctx context.Context, log *slog.Logger) (stop func(), err error) {
	exporter, err := newExporter(ctx)
	if err != nil || exporter == nil {
		return func() {}, err
	}
	about, err := resource.New(ctx,
		resource.WithAttributes(attribute.String("service.name", "envworker"), attribute.String("service.version", version.Version)),
		resource.WithHost(), resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		return nil, fmt.Errorf("OTEL_RESOURCE_ATTRIBUTES: %w", err)
	}
	failed := func(err error) { log.Warn("could not export traces", "error", err) }
	otel.SetErrorHandler(otel.ErrorHandlerFunc(failed))
	// The provider is not made the global one, which containerd would fill with a span for each of its requests.
	provider := sdktrace.NewTracerProvider(sdktrace.WithBatcher(exporter), sdktrace.WithResource(about))
	activeTracer.Store(&tracer{provider.Tracer("github.com/envworker/envworker")})
	return func() {
		activeTracer.Store(nil)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
		defer cancel()
		if err := provider.Shutdown(ctx); err != nil {
			failed(err)
		}
	}, nil
}

// newExporter returns nil if traces are off.
func newExporter(ctx context.Context) (sdktrace.SpanExporter, error) {
	word := func(name string) string { return strings.ToLower(strings.TrimSpace(os.Getenv(name))) }
	endpoint := cmp.Or(word("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"), word("OTEL_EXPORTER_OTLP_ENDPOINT"))
	switch kind := word("OTEL_TRACES_EXPORTER"); {
	case word("OTEL_SDK_DISABLED") == "true", kind == "none", kind == "" && endpoint == "":
		return nil, nil
	case kind != "" && kind != "otlp":
		return nil, fmt.Errorf("OTEL_TRACES_EXPORTER is otlp or none, not %q", kind)
	}
	// The library would take collector:4318 for a scheme and a path, and send nothing.
	if u, err := url.Parse(endpoint); endpoint != "" && (err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https") {
		return nil, fmt.Errorf("the OTLP endpoint in OTEL_EXPORTER_OTLP_ENDPOINT or OTEL_EXPORTER_OTLP_TRACES_ENDPOINT must be a URL, such as http://collector:4318")
	}
	switch protocol := cmp.Or(word("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"), word("OTEL_EXPORTER_OTLP_PROTOCOL")); protocol {
	case "", "http/protobuf":
		return otlptracehttp.New(ctx)
	case "grpc":
		return otlptracegrpc.New(ctx)
	default:
		return nil, fmt.Errorf("OTEL_EXPORTER_OTLP_PROTOCOL is http/protobuf or grpc, not %q", protocol)
	}
}
