package managed

import (
	"encoding/json"
	"slices"

	"github.com/envworker/envworker/internal/declaration"
	"github.com/envworker/envworker/tools"
)

// snapshot is what we read of a session.
type snapshot struct {
	Status    string            `json:"status"`
	Metadata  map[string]string `json:"metadata"`
	Agent     agent             `json:"agent"`
	Resources []resource        `json:"resources"`
	// AsyncTools says whether a thread's calls may run side by side.
	AsyncTools json.RawMessage `json:"async_tools"`
}

type resource struct {
	Type      string `json:"type"`
	StoreID   string `json:"memory_store_id"`
	Name      string `json:"name"`
	Access    string `json:"access"`
	MountPath string `json:"mount_path"`
}

func (r resource) isReadOnly() bool { return r.Access == "read_only" }

type agent struct {
	ID    string `json:"id"`
	Tools []struct {
		Type string `json:"type"`
		tools.Definition
	} `json:"tools"`
	Skills     []skillReference `json:"skills"`
	Multiagent struct {
		Agents    []agent `json:"agents"`
		Subagents roster  `json:"subagents"`
		Workflows roster  `json:"workflows"`
	} `json:"multiagent"`
}

type roster struct {
	Agents []agent `json:"predefined_agents"`
}

type skillReference struct {
	ID      string `json:"skill_id"`
	Version string `json:"version"`
}

// team returns the agent and then its subagents.
func (a *agent) team() []agent {
	return slices.Concat([]agent{*a}, a.Multiagent.Agents, a.Multiagent.Subagents.Agents, a.Multiagent.Workflows.Agents)
}

// teamSkills returns each skill once, in the version of the first agent that has it.
func (a *agent) teamSkills() []skillReference {
	var skills []skillReference
	for _, member := range a.team() {
		for _, skill := range member.Skills {
			if !slices.ContainsFunc(skills, func(other skillReference) bool { return other.ID == skill.ID }) {
				skills = append(skills, skill)
			}
		}
	}
	return skills
}

// checkDeclarations warns of our MCP tools that the session declares otherwise than their servers do now.
func (it *item) checkDeclarations(a *agent) {
	offered := it.worker.CustomTools()
	for _, member := range a.team() {
		for _, declared := range member.Tools {
			if declared.Type != "custom" || !it.worker.Serves(declared.Name) {
				continue
			}
			if drift := declaration.Compare(declared.Definition, offered); drift != declaration.Current {
				it.log.Warn("the session declares "+string(drift), "tool", declared.Name, "fix", "envworker tools --sync "+member.ID)
			}
		}
	}
}
