package agenttools

import (
	"cmp"
	"context"
	"encoding/json"
	jsonv2 "encoding/json/v2"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/option"

	"github.com/envworker/envworker/internal/declaration"
	"github.com/envworker/envworker/tools"
)

// attempts is how often an update is tried while others are changing the agent too.
const attempts = 3

// Agent is one agent of Managed Agents.
type Agent struct {
	ID string
	// Offered are the tools that it should have. Owns says which names are ours, whether offered or not.
	Offered []tools.Definition
	Owns    func(name string) bool
	// Options go to the SDK, which by default takes its credential and address from the environment.
	Options []option.RequestOption
}

// stored is all that we read and write of an agent. Its other tools go back byte for byte.
type stored struct {
	Version int64             `json:"version,omitzero"`
	Tools   []json.RawMessage `json:"tools"`
}

// Check returns a line for each way in which the agent differs from what is offered.
func (a Agent) Check(ctx context.Context) (differences []string, err error) {
	agent, err := a.read(ctx)
	if err != nil {
		return nil, err
	}
	_, differences, err = a.merge(agent.Tools)
	return differences, err
}

// Sync is Check, and then removes the differences. It makes no new version of an agent that has none.
func (a Agent) Sync(ctx context.Context) (differences []string, err error) {
	for attempt := 1; ; attempt++ {
		agent, err := a.read(ctx)
		if err != nil {
			return nil, err
		}
		if agent.Tools, differences, err = a.merge(agent.Tools); err != nil || len(differences) == 0 {
			return nil, err
		}
		body, err := json.Marshal(agent)
		if err != nil {
			return nil, err
		}
		// The SDK would send a stale version again.
		_, err = a.service().Update(ctx, a.ID, anthropic.BetaAgentUpdateParams{},
			option.WithRequestBody("application/json", body), option.WithResponseBodyInto(new([]byte)), option.WithMaxRetries(0))
		if err == nil {
			return differences, nil
		}
		if refusal, ok := errors.AsType[*anthropic.Error](err); !ok || refusal.StatusCode != http.StatusConflict || attempt == attempts {
			return nil, a.explain("update", err)
		}
	}
}

func (a Agent) service() *anthropic.BetaAgentService {
	client := anthropic.NewClient(append([]option.RequestOption{option.WithRequestTimeout(time.Minute)}, a.Options...)...)
	return &client.Beta.Agents
}

func (a Agent) read(ctx context.Context) (agent stored, err error) {
	var body []byte
	if _, err := a.service().Get(ctx, a.ID, anthropic.BetaAgentGetParams{}, option.WithResponseBodyInto(&body)); err != nil {
		return agent, a.explain("read", err)
	}
	// The list is replaced whole, so one that was not really read would wipe the agent's.
	if err := json.Unmarshal(body, &agent); err != nil || agent.Version == 0 {
		return agent, fmt.Errorf("read the agent %s: the reply is not an agent; check ANTHROPIC_BASE_URL", a.ID)
	}
	return agent, nil
}

func (a Agent) explain(action string, err error) error {
	refusal, ok := errors.AsType[*anthropic.Error](err)
	if !ok {
		return fmt.Errorf("%s the agent %s: %w", action, a.ID, err)
	}
	var hint string
	if refusal.StatusCode == http.StatusUnauthorized || refusal.StatusCode == http.StatusForbidden {
		hint = " (ANTHROPIC_API_KEY must be an API key of the agent's workspace, not an environment key)"
	}
	return fmt.Errorf("%s the agent %s: the API answered %d: %.500s%s", action, a.ID, refusal.StatusCode,
		cmp.Or(refusal.Message, http.StatusText(refusal.StatusCode)), hint)
}

// merge keeps every entry in its place, and puts new ones last.
func (a Agent) merge(entries []json.RawMessage) (merged []json.RawMessage, differences []string, err error) {
	merged = []json.RawMessage{}
	missing, count := slices.Clone(a.Offered), 0
	for _, raw := range entries {
		var declared custom
		if jsonv2.Unmarshal(raw, &declared, json.DefaultOptionsV1()) == nil && declared.Type == "custom" && a.Owns(declared.Name) {
			drift := declaration.Compare(declared.Definition, missing)
			if drift != declaration.Current {
				differences = append(differences, fmt.Sprintf("%s: %s", declared.Name, drift))
			}
			if drift == declaration.Gone {
				continue
			}
			i := slices.IndexFunc(missing, func(tool tools.Definition) bool { return tool.Name == declared.Name })
			declared.Definition = missing[i]
			raw, missing = declared.entry(), slices.Delete(missing, i, i+1)
		}
		if merged = append(merged, raw); declared.Type == "custom" {
			count++
		}
	}
	for _, tool := range missing {
		merged, differences = append(merged, entry(tool)), append(differences, tool.Name+": a tool that the agent lacks")
	}
	return merged, differences, checkCount(count + len(missing))
}
