package hub

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

const idempotencyHeader = "Idempotency-Key"

// The bodies that both the API and its client use.
type (
	identified struct {
		ID string `json:"id"`
	}
	cancelled struct {
		Cancelled bool `json:"cancelled"`
	}
	heldCalls struct {
		Calls []tools.Call `json:"calls"`
	}
	confirmation struct {
		Allow   *bool  `json:"allow"`
		Message string `json:"message,omitempty"`
	}
	toolDefinitions struct {
		Tools []tools.Definition `json:"tools"`
	}
	toolList struct {
		Tools json.RawMessage `json:"tools"`
	}
	thread struct {
		ID     string          `json:"id"`
		Parent string          `json:"parent,omitempty"`
		Tools  json.RawMessage `json:"tools,omitempty"`
	}
	workerList struct {
		Workers []link.WorkerInfo `json:"workers"`
	}
	sessionList struct {
		Sessions []link.SessionInfo `json:"sessions"`
	}
)

func (h *Hub) routes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("GET /v1/workers", handler(h.listWorkers))
	mux.Handle("GET /v1/sessions", handler(h.listSessions))
	mux.Handle("POST /v1/sessions", handler(h.createSession))
	const session = " /v1/sessions/{id}"
	for pattern, serve := range map[string]func(http.ResponseWriter, *http.Request, *link.RemoteSession) error{
		"DELETE" + session:                         deleteSession,
		"GET" + session + "/tools":                 listTools,
		"PUT" + session + "/tools":                 updateTools,
		"POST" + session + "/threads":              addThread,
		"POST" + session + "/calls":                call,
		"POST" + session + "/calls/{call}/cancel":  cancelCall,
		"POST" + session + "/calls/{call}/confirm": confirmCall,
		"GET" + session + "/held":                  listHeld,
		"GET" + session + "/file":                  getFile,
		"PUT" + session + "/file":                  putFile,
		"GET" + session + "/archive":               getArchive,
		"PUT" + session + "/archive":               putArchive,
		session + "/mcp":                           h.serveMCP,
	} {
		mux.Handle(strings.TrimSpace(pattern), handler(func(w http.ResponseWriter, r *http.Request) error {
			found, err := h.links.Session(r.PathValue("id"))
			if err != nil {
				return err
			}
			return serve(w, r, found)
		}))
	}
	mux.Handle("/", noRoute(mux))
	return mux
}

func (h *Hub) listWorkers(w http.ResponseWriter, _ *http.Request) error {
	writeJSON(w, workerList{h.links.Workers()})
	return nil
}

func (h *Hub) listSessions(w http.ResponseWriter, r *http.Request) error {
	writeJSON(w, sessionList{h.links.Sessions(r.Context())})
	return nil
}

func (h *Hub) createSession(w http.ResponseWriter, r *http.Request) error {
	request, err := readJSON[link.CreateRequest](w, r)
	if err != nil {
		return err
	}
	if key := r.Header.Get(idempotencyHeader); key != "" {
		// Mixed with the token, even a key like "job-1" gives an ID that nobody can guess.
		mac := hmac.New(sha256.New, []byte(link.Bearer(r)))
		mac.Write([]byte(key))
		request.Key = string(mac.Sum(nil))
	}
	session, err := h.links.Create(r.Context(), request)
	if err != nil {
		return err
	}
	writeJSON(w, identified{session.ID()})
	return nil
}

func deleteSession(w http.ResponseWriter, r *http.Request, session *link.RemoteSession) error {
	return answer(w, identified{session.ID()}, session.Delete(r.Context()))
}

func listTools(w http.ResponseWriter, r *http.Request, session *link.RemoteSession) error {
	definitions, err := session.Tools(r.Context(), r.URL.Query().Get("thread"))
	return answer(w, toolDefinitions{definitions}, err)
}

func updateTools(w http.ResponseWriter, r *http.Request, session *link.RemoteSession) error {
	request, err := readJSON[toolList](w, r)
	if err != nil {
		return err
	}
	if len(request.Tools) == 0 || string(request.Tools) == "null" {
		return link.Errorf(link.Invalid, "tools is required: give the whole new list")
	}
	if err := session.UpdateTools(r.Context(), request.Tools); err != nil {
		return err
	}
	definitions, err := session.Tools(r.Context(), "")
	return answer(w, toolDefinitions{definitions}, err)
}

func addThread(w http.ResponseWriter, r *http.Request, session *link.RemoteSession) error {
	request, err := readJSON[thread](w, r)
	if err != nil {
		return err
	}
	if request.ID == "" {
		request.ID = newID("thread")
	}
	return answer(w, identified{request.ID}, session.AddThread(r.Context(), request.ID, request.Parent, request.Tools))
}

func call(w http.ResponseWriter, r *http.Request, session *link.RemoteSession) error {
	request, err := readJSON[tools.Call](w, r)
	if err != nil {
		return err
	}
	if request.Name == "" {
		return link.Errorf(link.Invalid, `name is required, as in {"name": "bash", "input": {"command": "ls"}}`)
	}
	if request.ID == "" {
		request.ID = newID("call")
		// A caller that gave no ID needs this one to ask again.
		w.Header().Set("Envworker-Call-Id", request.ID)
	}
	result, err := session.CallJSON(r.Context(), request)
	if err != nil {
		return err
	}
	// The result goes on as the worker wrote it, with the ID put in front. A valid ID needs no escapes.
	start, rest := `{"id":"`+request.ID+`",`, result[1:]
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(len(start)+len(rest)+1))
	_, _ = io.WriteString(w, start) // the client may have gone
	_, _ = w.Write(rest)
	_, _ = io.WriteString(w, "\n")
	return nil
}

func cancelCall(w http.ResponseWriter, r *http.Request, session *link.RemoteSession) error {
	stopped, err := session.Cancel(r.Context(), r.PathValue("call"))
	return answer(w, cancelled{stopped}, err)
}

func listHeld(w http.ResponseWriter, r *http.Request, session *link.RemoteSession) error {
	calls, err := session.Held(r.Context())
	return answer(w, heldCalls{calls}, err)
}

func confirmCall(w http.ResponseWriter, r *http.Request, session *link.RemoteSession) error {
	request, err := readJSON[confirmation](w, r)
	if err != nil {
		return err
	}
	if request.Allow == nil {
		return link.Errorf(link.Invalid, "allow is required: true or false")
	}
	id := r.PathValue("call")
	return answer(w, identified{id}, session.Confirm(r.Context(), id, *request.Allow, request.Message))
}

func newID(kind string) string { return kind + "_" + rand.Text() }
