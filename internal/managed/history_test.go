package managed

import "testing"

// The runner stops only the calls that it has started, and one that was plainly due can run before that.
func TestACallThatTheServiceClosesIsStopped(t *testing.T) {
	for call, result := range map[string]*event{
		"agent.tool_use":        {Type: "agent.tool_result", ToolUse: "call"},
		"agent.custom_tool_use": {Type: "user.custom_tool_result", CustomUse: "call"},
	} {
		h := history{open: map[string]*use{}, voided: map[string]bool{}}
		h.apply(&event{ID: "call", Type: call, Permission: "allow"}, true)
		u := h.open["call"]
		if h.apply(result, false); u.interrupted.Err() == nil {
			t.Errorf("%s: it runs on", call)
		}
	}
}
