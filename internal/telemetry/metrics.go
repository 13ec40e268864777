package telemetry

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/envworker/envworker/internal/version"
	"github.com/envworker/envworker/tools"
)

const (
	maxToolLabels = 512
	// The queue's depth is a request to the service, so scrapes share an answer and do not wait long for one.
	queueMaxAge  = 5 * time.Second
	queueTimeout = 3 * time.Second
)

var (
	activeMetrics atomic.Pointer[metrics]
	toolNames     = nameSet{seen: map[string]bool{}}
)

// Source is the running worker, as the endpoints see it.
type Source struct {
	// State is called for each scrape.
	State func() State
	// Ready returns why the worker cannot serve, or nil.
	Ready func() error
	// QueueDepth counts the work that waits for any worker. It is nil where there is no queue.
	QueueDepth func(context.Context) (int, error)
}

// State holds the values of the gauges.
type State struct {
	Capacity, Awake, Room int
	// Sessions counts them by state.
	Sessions map[string]int
}

type metrics struct {
	registry     *prometheus.Registry
	running      prometheus.Gauge
	calls        *prometheus.CounterVec
	callSeconds  *prometheus.HistogramVec
	startSeconds *prometheus.HistogramVec
}

func newMetrics(source Source) *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), &gauges{source: source})
	with := promauto.With(registry)
	with.NewGauge(prometheus.GaugeOpts{
		Name: "envworker_build_info", Help: "Always 1.", ConstLabels: prometheus.Labels{"version": version.Version},
	}).Set(1)
	return &metrics{
		registry: registry,
		running:  with.NewGauge(prometheus.GaugeOpts{Name: "envworker_calls_running", Help: "Tool calls under way."}),
		calls: with.NewCounterVec(prometheus.CounterOpts{
			Name: "envworker_calls_total", Help: "Tool calls that have been answered.",
		}, []string{"tool", "profile", "outcome"}),
		callSeconds: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "envworker_call_duration_seconds", Help: "Time from a call to its result.",
			Buckets: []float64{.001, .005, .025, .1, .5, 2.5, 10, 60, 300, 3600},
		}, []string{"tool"}),
		startSeconds: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "envworker_sandbox_start_duration_seconds", Help: "Time that a session waited for its sandbox.",
			Buckets: []float64{.005, .025, .1, .25, 1, 5, 30, 300},
		}, []string{"profile", "start"}),
	}
}

var (
	awakeDesc    = prometheus.NewDesc("envworker_sessions_awake", "Sessions that count against max_sessions.", nil, nil)
	capacityDesc = prometheus.NewDesc("envworker_sessions_max", "The value of max_sessions.", nil, nil)
	roomDesc     = prometheus.NewDesc("envworker_sessions_room", "How many more sessions the worker would take now.", nil, nil)
	sessionsDesc = prometheus.NewDesc("envworker_sessions", "Sessions on this worker.", []string{"state"}, nil)
	readyDesc    = prometheus.NewDesc("envworker_ready", "1 if /readyz succeeds.", nil, nil)
	queueDesc    = prometheus.NewDesc("envworker_queue_depth", "Managed Agents work that waits for any worker of the environment.", nil, nil)
)

// gauges reads the worker's state when it is scraped.
type gauges struct {
	source Source

	mu       sync.Mutex
	asked    time.Time
	depth    int
	depthErr error
}

func (g *gauges) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{awakeDesc, capacityDesc, roomDesc, sessionsDesc, readyDesc, queueDesc} {
		descs <- desc
	}
}

func (g *gauges) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value int, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	state := g.source.State()
	gauge(awakeDesc, state.Awake)
	gauge(capacityDesc, state.Capacity)
	gauge(roomDesc, state.Room)
	for name, count := range state.Sessions {
		gauge(sessionsDesc, count, name)
	}
	ready := 0
	if g.source.Ready() == nil {
		ready = 1
	}
	gauge(readyDesc, ready)
	// An unknown depth is left out: a zero would tell an autoscaler to shrink.
	if depth, err := g.queueDepth(); err == nil {
		gauge(queueDesc, depth)
	}
}

func (g *gauges) queueDepth() (int, error) {
	if g.source.QueueDepth == nil {
		return 0, nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if time.Since(g.asked) > queueMaxAge {
		ctx, cancel := context.WithTimeout(context.Background(), queueTimeout)
		defer cancel()
		g.depth, g.depthErr = g.source.QueueDepth(ctx)
		g.asked = time.Now()
	}
	return g.depth, g.depthErr
}

// nameSet bounds the values of the tool label, since a model can call any name.
type nameSet struct {
	mu   sync.Mutex
	seen map[string]bool
}

func (s *nameSet) label(name string) string {
	if tools.IsSandboxed(name) {
		return name
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.seen[name] {
		if len(s.seen) >= maxToolLabels || tools.CheckID("tool", name) != nil {
			return "other"
		}
		s.seen[name] = true
	}
	return name
}
