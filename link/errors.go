package link

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
)

// ErrorType is the class of an Error.
type ErrorType string

// The classes of error.
const (
	Invalid      ErrorType = "invalid_request_error"
	Unauthorized ErrorType = "authentication_error"
	NotFound     ErrorType = "not_found_error"
	Conflict     ErrorType = "conflict_error"
	TooLarge     ErrorType = "request_too_large"
	Internal     ErrorType = "api_error"
	// Unavailable means that the same request may work later.
	Unavailable ErrorType = "unavailable_error"
	// Draining means that the worker is stopping and has not started the request. A Server sends it again by itself.
	Draining ErrorType = "draining_error"
)

// Error says why a request was not served. A tool that fails gives a result, not an Error.
type Error struct {
	Type    ErrorType `json:"type"`
	Message string    `json:"message"`
}

func (e *Error) Error() string { return e.Message }

// Errorf returns an Error of the given class.
func Errorf(class ErrorType, format string, args ...any) error {
	return &Error{Type: class, Message: fmt.Sprintf(format, args...)}
}

// TypeOf returns the class of err: Internal unless it wraps an *Error, and empty for nil.
func TypeOf(err error) ErrorType {
	if err == nil {
		return ""
	}
	if known, ok := errors.AsType[*Error](err); ok {
		return known.Type
	}
	return Internal
}

// WriteError answers an HTTP request with {"error": {"type", "message"}} and the status of err's class.
func WriteError(w http.ResponseWriter, err error) {
	class := TypeOf(err)
	status := http.StatusInternalServerError
	switch class {
	case Invalid:
		status = http.StatusBadRequest
	case Unauthorized:
		status = http.StatusUnauthorized
		w.Header().Set("WWW-Authenticate", "Bearer")
	case NotFound:
		status = http.StatusNotFound
	case Conflict:
		status = http.StatusConflict
	case TooLarge:
		status = http.StatusRequestEntityTooLarge
	case Unavailable, Draining:
		status = http.StatusServiceUnavailable
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]Error{"error": {Type: class, Message: err.Error()}}) // the client may have gone
}
