package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestDisabledToolsMustBeTheWorkers(t *testing.T) {
	const servers = "\nmcp_servers: {tickets: {command: [tickets-mcp]}}"
	for list, want := range map[string]string{
		"[bash, web_fetch, tickets_delete]": "[bash web_fetch tickets_delete]",
		"null":                              "[]",
		"[read, Bash]":                      `c.yaml:1:24: disabled_tools[1]: "Bash" is not a tool of this worker`,
		"[docs_delete]":                     "is not a tool",
		"[tickets]":                         "is not a tool",
		"[tickets_*, '*_delete', web_*]":    "[tickets_* *_delete web_*]",
		"[docs_*]":                          "is not a tool",
		"['tickets_[']":                     "is not a tool",
		"['tickets_a b']":                   "is not a tool",
		"bash":                              "expected a list",
	} {
		config, err := Parse("c.yaml", []byte("disabled_tools: "+list+servers))
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprint(config.DisabledTools)
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", list, got, want)
		}
	}
}
