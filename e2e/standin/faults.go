package standin

import (
	"cmp"
	"io"
	"net/http"
	"slices"
	"strconv"
	"time"
)

// Route is one endpoint of the service.
type Route string

// The endpoints.
const (
	Poll      Route = "GET /v1/environments/{environment}/work/poll"
	Stats     Route = "GET /v1/environments/{environment}/work/stats"
	Ack       Route = "POST /v1/environments/{environment}/work/{id}/ack"
	Heartbeat Route = "POST /v1/environments/{environment}/work/{id}/heartbeat"
	Stop      Route = "POST /v1/environments/{environment}/work/{id}/stop"

	GetSession   Route = "GET /v1/sessions/{id}"
	ListEvents   Route = "GET /v1/sessions/{id}/events"
	StreamEvents Route = "GET /v1/sessions/{id}/events/stream"
	SendEvents   Route = "POST /v1/sessions/{id}/events"

	GetSkill      Route = "GET /v1/skills/{id}/versions/{version}"
	DownloadSkill Route = "GET /v1/skills/{id}/versions/{version}/content"

	ListMemories Route = "GET /v1/memory_stores/{id}/memories"
	CreateMemory Route = "POST /v1/memory_stores/{id}/memories"
	GetMemory    Route = "GET /v1/memory_stores/{id}/memories/{memory}"
	UpdateMemory Route = "POST /v1/memory_stores/{id}/memories/{memory}"
	DeleteMemory Route = "DELETE /v1/memory_stores/{id}/memories/{memory}"
)

// Fault makes requests slow or fail.
type Fault struct {
	Route Route
	// ID limits the fault to one session, skill or store.
	ID string
	// Times is how many requests it hits. Zero means all, until it is lifted.
	Times int

	// Delay comes before the request is handled or refused.
	Delay time.Duration
	// Status refuses the request, with Message and RetryAfter if they are set.
	Status     int
	Message    string
	RetryAfter time.Duration
	// Proxy makes the refusal plain text, and not the service's own.
	Proxy bool
	// LoseReply lets the request take effect, and then cuts the connection.
	LoseReply bool

	hits int
}

// Inject adds a fault, which lasts until Times is used up or it is lifted.
func (s *Service) Inject(fault Fault) *Injected {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.faults = append(s.faults, &fault)
	return &Injected{s, &fault}
}

// Injected is a fault in force.
type Injected struct {
	service *Service
	fault   *Fault
}

// Hits returns how many requests the fault has hit.
func (i *Injected) Hits() int {
	i.service.mu.Lock()
	defer i.service.mu.Unlock()
	return i.fault.hits
}

// Lift ends the fault.
func (i *Injected) Lift() {
	i.service.mu.Lock()
	defer i.service.mu.Unlock()
	i.service.faults = slices.DeleteFunc(i.service.faults, func(f *Fault) bool { return f == i.fault })
}

// Count returns how many requests have come to a route, refused ones included.
func (s *Service) Count(route Route) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counts[route]
}

// arrive counts a request and returns the fault that hits it, which may be the zero one.
func (s *Service) arrive(route Route, id string) Fault {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts[route]++
	for _, f := range s.faults {
		if f.Route == route && (f.ID == "" || f.ID == id) && (f.Times == 0 || f.hits < f.Times) {
			f.hits++
			return *f
		}
	}
	return Fault{}
}

func (s *Service) serve(route Route, handle handler, w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return
	}
	fault := s.arrive(route, r.PathValue("id"))
	if fault.Delay > 0 {
		select {
		case <-time.After(fault.Delay):
		case <-r.Context().Done():
			return
		}
	}
	if fault.Proxy {
		http.Error(w, http.StatusText(fault.Status), fault.Status)
		return
	}
	if fault.Status != 0 {
		if fault.RetryAfter > 0 {
			w.Header().Set("Retry-After", strconv.FormatFloat(fault.RetryAfter.Seconds(), 'f', -1, 64))
		}
		refuse(fault.Status, cmp.Or(fault.Message, http.StatusText(fault.Status))).send(w)
		return
	}
	answer := s.handle(handle, &request{Request: r, body: body})
	if fault.LoseReply {
		panic(http.ErrAbortHandler)
	}
	answer.send(w)
}
