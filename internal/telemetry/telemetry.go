// Package telemetry gives the worker's Prometheus metrics, its health endpoints and its OpenTelemetry traces.
// They belong to the process, and each costs next to nothing until it is turned on.
package telemetry

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/envworker/envworker/tools"
)

// StartCall marks the start of a tool call. Call the function that it returns once, with the result.
// Neither inputs nor results leave the process this way.
func StartCall(ctx context.Context, session string, call tools.Call, profile string) (context.Context, func(tools.Result)) {
	m, t := activeMetrics.Load(), activeTracer.Load()
	if m == nil && t == nil {
		return ctx, func(tools.Result) {}
	}
	began, tool := time.Now(), toolNames.label(call.Name)
	var span trace.Span
	if t != nil {
		// The names are those of OpenTelemetry's conventions for generative AI.
		ctx, span = t.Start(ctx, "execute_tool "+tool, trace.WithAttributes(
			attribute.String("gen_ai.operation.name", "execute_tool"),
			attribute.String("gen_ai.tool.name", tool),
			attribute.String("gen_ai.tool.call.id", call.ID),
			attribute.String("gen_ai.conversation.id", session),
			attribute.String("envworker.thread", call.Thread),
			attribute.String("envworker.profile", profile),
		))
	}
	if m != nil {
		m.running.Inc()
	}
	return ctx, func(result tools.Result) {
		if m != nil {
			outcome := "ok"
			if result.IsError {
				outcome = "error"
			}
			m.running.Dec()
			m.calls.WithLabelValues(tool, profile, outcome).Inc()
			m.callSeconds.WithLabelValues(tool).Observe(time.Since(began).Seconds())
		}
		if span != nil {
			if result.IsError {
				span.SetAttributes(attribute.String("error.type", "tool_error"))
				span.SetStatus(codes.Error, "the result is an error")
			}
			span.End()
		}
	}
}

// SandboxStarted notes how long a session waited for its sandbox, and whether that came from the warm pool.
func SandboxStarted(profile string, warm bool, took time.Duration) {
	if m := activeMetrics.Load(); m != nil {
		from := "cold"
		if warm {
			from = "warm"
		}
		m.startSeconds.WithLabelValues(profile, from).Observe(took.Seconds())
	}
}
