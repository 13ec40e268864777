package managed

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"

	"github.com/envworker/envworker/tools"
)

// formatVersion is the version of every file that this package keeps.
const formatVersion = 1

// claim is one delivery of a work item. Once acked it may never be offered again, so it is kept in a file from before
// the ack until the item is over. The service reuses work IDs, so the file has a random name.
type claim struct {
	Version     int    `json:"version"`
	Environment string `json:"environment"`
	Work        string `json:"work"`
	Session     string `json:"session,omitempty"` // empty for an item that is not a session, such as a health check
	Token       string `json:"token,omitempty"`
	Boot        string `json:"boot"`

	Heartbeat string    `json:"heartbeat"` // what the next heartbeat expects
	Expires   time.Time `json:"expires"`
	Unsure    bool      `json:"unsure,omitempty"` // a later heartbeat may have taken effect without our hearing of it

	path    string
	resumed bool
}

func (d *Driver) newClaim(work *anthropic.BetaSelfHostedWork) *claim {
	c := &claim{
		Version: formatVersion, Environment: d.config.EnvironmentID, Work: work.ID, Token: tokenIn(work.Secret),
		Boot: d.worker.BootID(), Heartbeat: "NO_HEARTBEAT", Expires: time.Now().Add(defaultLease),
		path: filepath.Join(d.claims, rand.Text()+".json"),
	}
	if work.Data.Type == "session" {
		if err := tools.CheckID("session ID", work.Data.ID); err != nil {
			d.log.Error("cannot serve a work item", "error", err)
		} else {
			c.Session = work.Data.ID
		}
	}
	return c
}

// tokenIn returns the session's token from an item's secret, or "" if there is none.
func tokenIn(secret string) string {
	var bundle struct {
		Token string `json:"sessions_token"`
	}
	decoded, err := base64.RawURLEncoding.DecodeString(strings.TrimRight(secret, "="))
	if err != nil || json.Unmarshal(decoded, &bundle) != nil {
		return ""
	}
	return bundle.Token
}

// save overwrites the file with one write and without truncating it, so no crash leaves it empty. It does not wait
// for the disk.
func (c *claim) save() error {
	data, err := json.Marshal(c)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(c.path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Close())
}

func loadClaims(dir string, log *slog.Logger) ([]*claim, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var claims []*claim
	for _, entry := range entries {
		c := &claim{path: filepath.Join(dir, entry.Name()), resumed: true}
		data, err := os.ReadFile(c.path)
		if err != nil {
			return nil, err
		}
		// The decoder stops at the end of the claim, where the tail of a longer one may follow.
		switch err := json.NewDecoder(bytes.NewReader(data)).Decode(c); {
		case err != nil:
			log.Warn("removing the unreadable record of a work item", "file", c.path, "error", err)
			_ = os.Remove(c.path) // the next start tries again
		case c.Version != formatVersion:
			return nil, fmt.Errorf("%s is from another version of envworker; run that version, or remove the file", c.path)
		default:
			claims = append(claims, c)
		}
	}
	return claims, nil
}
