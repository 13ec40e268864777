package link

import (
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/base32"
	"strings"

	"github.com/envworker/envworker/tools"
)

const (
	nonceBytes = 32
	// digestLength is the length of a worker's ID and of a session's own part: 130 bits in base 32.
	digestLength  = 26
	sessionPrefix = "s_"
)

// WorkerID returns the ID of the worker that holds this key.
func WorkerID(key ed25519.PublicKey) string { return digest(key) }

func digest(data []byte) string {
	sum := sha256.Sum256(data)
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:])[:digestLength])
}

// proof returns what a worker signs. The prefix keeps a control plane from getting anything else signed.
func proof(nonce []byte) []byte { return append([]byte(Subprotocol+" hello\n"), nonce...) }

// verify returns the worker's ID if its hello answers the challenge.
func (h *hello) verify(nonce []byte) (string, error) {
	if len(h.PublicKey) != ed25519.PublicKeySize || !ed25519.Verify(h.PublicKey, proof(nonce), h.Signature) {
		return "", Errorf(Invalid, "the signature does not prove the worker's key")
	}
	return WorkerID(h.PublicKey), nil
}

func sessionID(worker, own string) string { return sessionPrefix + worker + "_" + own }

// WorkerOf returns the ID of the worker that a session lives on.
func WorkerOf(session string) (string, error) {
	if err := tools.CheckID("session ID", session); err != nil {
		return "", Errorf(Invalid, "%v", err)
	}
	rest, prefixed := strings.CutPrefix(session, sessionPrefix)
	worker, own, _ := strings.Cut(rest, "_")
	if !prefixed || len(worker) != digestLength || len(own) != digestLength {
		return "", Errorf(NotFound, "there is no session %s; use the ID that creating a session returned", session)
	}
	return worker, nil
}
