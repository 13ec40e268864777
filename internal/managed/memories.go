package managed

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/option"
)

// The most memories in a page of a listing, without their content and with it.
const (
	basicPageSize = 100
	fullPageSize  = 20
)

// memory is what we read of one.
type memory struct {
	Type    string `json:"type"`
	ID      string `json:"id"`
	Path    string `json:"path"`
	Digest  string `json:"content_sha256"`
	Content string `json:"content"`
}

// memories is one memory store on the service. Only a work item's token opens it.
type memories struct {
	api   *anthropic.BetaMemoryStoreMemoryService
	store string
	auth  option.RequestOption
}

// list visits every memory, with its content if full.
func (m memories) list(ctx context.Context, full bool, visit func(memory) error) error {
	params := anthropic.BetaMemoryStoreMemoryListParams{View: "basic", Limit: anthropic.Int(basicPageSize)}
	if full {
		params = anthropic.BetaMemoryStoreMemoryListParams{View: "full", Limit: anthropic.Int(fullPageSize)}
	}
	for {
		page, err := fetch[page[memory]](ctx, func(ctx context.Context, into option.RequestOption) error {
			_, err := m.api.List(ctx, m.store, params, m.auth, into)
			return err
		})
		if err != nil {
			return err
		}
		for _, listed := range page.Data {
			if listed.Type == "memory" {
				if err := visit(listed); err != nil {
					return err
				}
			}
		}
		if page.Next == "" {
			return nil
		}
		if page.Next == params.Page.Value {
			return errors.New("the service's listing does not advance")
		}
		params.Page = anthropic.String(page.Next)
	}
}

func (m memories) get(ctx context.Context, id string) (memory, error) {
	return fetch[memory](ctx, func(ctx context.Context, into option.RequestOption) error {
		_, err := m.api.Get(ctx, id, anthropic.BetaMemoryStoreMemoryGetParams{MemoryStoreID: m.store, View: "full"}, m.auth, into)
		return err
	})
}

// put replaces the version old of a memory, or creates one where old has no ID.
func (m memories) put(ctx context.Context, name string, old version, content string) (memory, error) {
	return fetch[memory](ctx, func(ctx context.Context, into option.RequestOption) (err error) {
		if old.ID == "" {
			_, err = m.api.New(ctx, m.store, anthropic.BetaMemoryStoreMemoryNewParams{Path: "/" + name, Content: anthropic.String(content)}, m.auth, into)
			return err
		}
		_, err = m.api.Update(ctx, old.ID, anthropic.BetaMemoryStoreMemoryUpdateParams{
			MemoryStoreID: m.store, Content: anthropic.String(content),
			Precondition: anthropic.BetaManagedAgentsPreconditionParam{ContentSha256: anthropic.String(old.Digest)},
		}, m.auth, into)
		return err
	})
}

func (m memories) remove(ctx context.Context, old version) error {
	params := anthropic.BetaMemoryStoreMemoryDeleteParams{MemoryStoreID: m.store, ExpectedContentSha256: anthropic.String(old.Digest)}
	_, err := fetch[json.RawMessage](ctx, func(ctx context.Context, into option.RequestOption) error {
		_, err := m.api.Delete(ctx, old.ID, params, m.auth, into)
		return err
	})
	return err
}

// isOutdated reports whether a request failed because the store is not as we last saw it.
func isOutdated(err error) bool {
	status := statusOf(err)
	return status == http.StatusConflict || status == http.StatusNotFound || status == http.StatusPreconditionFailed
}
