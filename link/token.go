package link

import (
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"net/http"
	"strings"
)

// Tokens are the bearer tokens that a server accepts. Two or more let one be replaced without a gap.
type Tokens []string

// Has reports whether token is one of them, in a time that gives none away.
func (t Tokens) Has(token string) bool {
	given, found := sha256.Sum256([]byte(token)), 0
	for _, known := range t {
		sum := sha256.Sum256([]byte(known))
		found |= subtle.ConstantTimeCompare(given[:], sum[:])
	}
	return found == 1 && token != ""
}

// Bearer returns a request's bearer token, or "".
func Bearer(r *http.Request) string {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return ""
	}
	return strings.TrimSpace(token)
}

// CheckToken refuses a token that a header cannot carry. The error starts with what, and does not show the token.
func CheckToken(what, token string) error {
	if token == "" || strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return fmt.Errorf("%s must be printable ASCII without spaces, such as the output of `openssl rand -hex 32`", what)
	}
	return nil
}
