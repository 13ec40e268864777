package hub

import (
	"bytes"
	"context"
	"encoding/json"
	jsonv2 "encoding/json/v2"
	"errors"
	"io"
	"net/http"
	"strings"
	"unicode/utf8"

	"github.com/envworker/envworker/internal/strictjson"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

// A handler has written nothing if it returns an error.
type handler func(http.ResponseWriter, *http.Request) error

func (serve handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	err := serve(w, r)
	if err == nil {
		return
	}
	if errors.Is(context.Cause(r.Context()), errRestarting) {
		err = errRestarting
		w.Header().Set("Retry-After", "1")
	}
	link.WriteError(w, err)
}

// noRoute answers, in the API's form, what no other pattern of mux matches.
func noRoute(mux *http.ServeMux) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		var allowed []string
		for _, method := range []string{http.MethodGet, http.MethodPost, http.MethodPut, http.MethodDelete} {
			if _, pattern := mux.Handler(&http.Request{Method: method, URL: r.URL}); pattern != "/" {
				allowed = append(allowed, method)
			}
		}
		if allowed == nil {
			return link.Errorf(link.NotFound, "the API has no path %.200q; sessions are at /v1/sessions", r.URL.Path)
		}
		w.Header().Set("Allow", strings.Join(allowed, ", "))
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusMethodNotAllowed)
		writeJSON(w, errorBody{link.Error{Type: link.Invalid, Message: "this path takes " + strings.Join(allowed, " or ")}})
		return nil
	}
}

type errorBody struct {
	Error link.Error `json:"error"`
}

// readBody reads a request's body, without a byte order mark.
func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, tools.MaxMessageBytes))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, link.Errorf(link.TooLarge, "the request is over the limit of %d MiB; send large files to the session's /file or /archive", tools.MaxMessageBytes>>20)
	}
	if err != nil {
		return nil, link.Errorf(link.Invalid, "read the request: %v", err)
	}
	if !utf8.Valid(body) { // decoding would quietly replace the bytes that are not
		return nil, link.Errorf(link.Invalid, "the body is not UTF-8; send other bytes to the session's /file")
	}
	return bytes.TrimPrefix(body, []byte("\ufeff")), nil
}

// readJSON reads a body strictly, so that a misspelt "tools" cannot give a session every tool. No body is {}.
func readJSON[T any](w http.ResponseWriter, r *http.Request) (T, error) {
	var value T
	body, err := readBody(w, r)
	if err != nil || len(bytes.TrimSpace(body)) == 0 {
		return value, err
	}
	if value, err = strictjson.Decode[T](body, jsonv2.RejectUnknownMembers(true)); err != nil {
		return value, link.Errorf(link.Invalid, "the body: %v", err)
	}
	return value, nil
}

// answer writes body, unless there is an error to return.
func answer(w http.ResponseWriter, body any, err error) error {
	if err == nil {
		writeJSON(w, body)
	}
	return err
}

func writeJSON(w http.ResponseWriter, body any) {
	w.Header().Set("Content-Type", "application/json")
	_ = encodeJSON(w, body) // the client may have gone
}

// encodeJSON leaves <, > and & as they are, since commands and their output are full of them.
func encodeJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}
