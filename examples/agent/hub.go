package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"

	"github.com/cenkalti/backoff/v7"
)

// maxTries covers a restart of the hub.
const maxTries = 8

// hub makes a request of the hub's API, and sends it again while the hub or the worker is away.
func hub(ctx context.Context, method, path string, body, reply any) error {
	url, token := os.Getenv("ENVWORKER_HUB_URL"), os.Getenv("ENVWORKER_API_TOKEN")
	if url == "" || token == "" {
		return errors.New("set ENVWORKER_HUB_URL and ENVWORKER_API_TOKEN; `envworker dev` prints both")
	}
	data, err := json.Marshal(body)
	if err != nil {
		return err
	}
	key := rand.Text() // so that creating a session twice makes one
	answer, err := backoff.Retry(ctx, func() ([]byte, error) {
		request, err := http.NewRequestWithContext(ctx, method, url+path, bytes.NewReader(data))
		if err != nil {
			return nil, backoff.Permanent(err)
		}
		request.Header = http.Header{"Authorization": {"Bearer " + token}, "Idempotency-Key": {key}}
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			return nil, err
		}
		defer response.Body.Close()
		answer, err := io.ReadAll(response.Body)
		if response.StatusCode != http.StatusOK {
			err = fmt.Errorf("%s %s: %s: %s", method, path, response.Status, bytes.TrimSpace(answer))
			if response.StatusCode < http.StatusBadGateway {
				err = backoff.Permanent(err)
			}
		}
		return answer, err
	}, backoff.WithMaxTries(maxTries), backoff.WithMaxElapsedTime(0))
	if err != nil {
		return backoff.LastError(err)
	}
	return json.Unmarshal(answer, reply)
}
