package managed

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/cenkalti/backoff/v7"
)

const (
	requestTimeout = 30 * time.Second
	firstRetryWait = 100 * time.Millisecond
	maxRetryAfter  = 10 * time.Minute
)

// client is the SDK's client with an environment key that can change. It never retries by itself.
type client struct {
	anthropic.Client
	http *http.Client
	key  atomic.Pointer[string]
}

func newClient(config Config) *client {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost = transport.MaxIdleConns // every request goes to one host
	transport.HTTP2 = &http.HTTP2Config{SendPingTimeout: 15 * time.Second}
	c := &client{http: &http.Client{Transport: transport}}
	c.key.Store(&config.Key)
	options := []option.RequestOption{
		option.WithoutEnvironmentDefaults(), // an API key in the environment is not ours to send
		option.WithAuthToken(config.Key),
		option.WithHTTPClient(c.http),
		option.WithMaxRetries(0),
		option.WithStreamIdleTimeout(0), // see stream
		option.WithoutOpenTelemetry(),
		option.WithMiddleware(func(r *http.Request, next option.MiddlewareNext) (*http.Response, error) {
			return next(withBearer(r, *c.key.Load()))
		}),
	}
	if config.BaseURL != "" {
		options = append(options, option.WithBaseURL(config.BaseURL))
	}
	c.Client = anthropic.NewClient(options...)
	return c
}

func withBearer(r *http.Request, bearer string) *http.Request {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+bearer)
	return r
}

// onlyToken sends an item's token in place of the environment key.
func onlyToken(token string) option.RequestOption {
	return option.WithMiddleware(func(r *http.Request, next option.MiddlewareNext) (*http.Response, error) {
		return next(withBearer(r, token))
	})
}

// preferToken sends an item's token, by which the service can tell deliveries apart. Tokens expire and may be
// missing, so from the first refusal on it sends the environment key.
func preferToken(token string) option.RequestOption {
	var refused atomic.Bool
	return option.WithMiddleware(func(r *http.Request, next option.MiddlewareNext) (*http.Response, error) {
		if token == "" || refused.Load() {
			return next(r)
		}
		response, err := next(withBearer(r, token))
		if err != nil || !isAuthStatus(response.StatusCode) {
			return response, err
		}
		response.Body.Close()
		refused.Store(true)
		if r.GetBody != nil {
			if r.Body, err = r.GetBody(); err != nil {
				return nil, err
			}
		}
		return next(r)
	})
}

// statusOf returns the HTTP status of the service's refusal, or 0 for any other error.
func statusOf(err error) int {
	if refusal, ok := errors.AsType[*anthropic.Error](err); ok {
		return refusal.StatusCode
	}
	return 0
}

// notFound returns the message of a 404 from the service itself. A proxy can answer 404 too.
func notFound(err error) string {
	if refusal, ok := errors.AsType[*anthropic.Error](err); ok && refusal.StatusCode == http.StatusNotFound && refusal.Type() == "not_found_error" {
		return refusal.Message
	}
	return ""
}

func isAuthStatus(status int) bool {
	return status == http.StatusUnauthorized || status == http.StatusForbidden
}

// isRefusal reports whether the service has said no to the request itself, so that it has had no effect.
func isRefusal(err error) bool {
	status := statusOf(err)
	return status/100 == 4 && status != http.StatusRequestTimeout && status != http.StatusTooManyRequests
}

// isServices reports whether an error is in the service's own form, which a proxy's is not.
func isServices(err error) bool {
	refusal, ok := errors.AsType[*anthropic.Error](err)
	return ok && refusal.Type() != ""
}

func retryAfter(err error) time.Duration {
	refusal, ok := errors.AsType[*anthropic.Error](err)
	if !ok || refusal.Response == nil {
		return 0
	}
	header, wait := refusal.Response.Header.Get("Retry-After"), time.Duration(0)
	if seconds, err := strconv.ParseFloat(header, 64); err == nil {
		wait = time.Duration(min(seconds, maxRetryAfter.Seconds()) * float64(time.Second))
	} else if at, err := http.ParseTime(header); err == nil {
		wait = time.Until(at)
	}
	return min(max(wait, 0), maxRetryAfter)
}

// pause spaces out attempts, each wait longer than the last.
type pause struct{ backoff.ExponentialBackOff }

func newPause(longest time.Duration) *pause {
	return &pause{backoff.ExponentialBackOff{InitialInterval: firstRetryWait, RandomizationFactor: 0.3, Multiplier: 2, MaxInterval: longest}}
}

// after returns the wait after an attempt that failed with err.
func (p *pause) after(err error) time.Duration { return max(p.NextBackOff(), retryAfter(err)) }

// retry makes a request that is safe to repeat a few times, until it succeeds or is refused.
func retry[T any](ctx context.Context, request func(context.Context) (T, error)) (T, error) {
	const attempts = 4
	wait := newPause(requestTimeout)
	for attempt := 1; ; attempt++ {
		limited, cancel := context.WithTimeout(ctx, requestTimeout)
		value, err := request(limited)
		cancel()
		if err == nil || isRefusal(err) || attempt == attempts || retryAfter(err) > time.Minute || !sleep(ctx, wait.after(err)) {
			return value, err
		}
	}
}

// page is a part of a listing.
type page[T any] struct {
	Data []T    `json:"data"`
	Next string `json:"next_page"`
}

// fetch retries a request, which must pass into to the SDK, and decodes the reply. Our own small types decode many
// times faster than the SDK's.
func fetch[T any](ctx context.Context, request func(ctx context.Context, into option.RequestOption) error) (T, error) {
	return retry(ctx, func(ctx context.Context) (reply T, err error) {
		var body []byte
		if err = request(ctx, option.WithResponseBodyInto(&body)); err == nil {
			err = json.Unmarshal(body, &reply)
		}
		return reply, err
	})
}

// reason describes an error for the agent, without addresses, in words that stay the same from one request to the next.
func reason(err error) string {
	if refusal, ok := errors.AsType[*anthropic.Error](err); ok {
		return fmt.Sprintf("the service answered %d: %.300s", refusal.StatusCode, refusal.Message)
	}
	if _, ok := errors.AsType[*url.Error](err); ok || errors.Is(err, context.DeadlineExceeded) {
		return "the service did not answer in time"
	}
	return fmt.Sprintf("%.300v", err)
}

// sleep reports whether ctx is still live after d.
func sleep(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}
