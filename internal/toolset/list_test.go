package toolset

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
)

// listOf turns YAML into the JSON that a hub would pass on.
func listOf(t interface{ Fatal(...any) }, source string) json.RawMessage {
	root, err := readYAML([]byte(source))
	if err != nil {
		t.Fatal(source, err)
	}
	return root.appendJSON(nil)
}

func withConfigs(configs string) string {
	return "[{type: agent_toolset_20260401, configs: [" + configs + "]}]"
}

// wantVerdicts checks that each list is refused with one problem that holds the text, or accepted if that is empty.
func wantVerdicts(t *testing.T, wrap func(string) string, verdicts map[string]string) {
	t.Helper()
	for source, want := range verdicts {
		_, err := New(listOf(t, wrap(source)))
		if (err == nil) != (want == "") || err != nil && (!strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n")) {
			t.Errorf("%.200s: got %v, want %q", source, err, want)
		}
	}
}

func numbered(n int, format string) string {
	items := make([]string, n)
	for i := range items {
		items[i] = fmt.Sprintf(format, i)
	}
	return strings.Join(items, ",")
}

func TestTheServiceMessagesAreKept(t *testing.T) {
	for config, want := range map[string]string{
		"allowed_domains: [a.com], blocked_domains: [b.com]": "tools.0.configs.0: Only one of allowed_domains or blocked_domains may be set.",
		"allowed_domains: []":                                "tools.0.configs.0.allowed_domains: Empty list of domains is ambiguous. Provide at least one domain or null.",
		"allowed_domains: [192.0.2.1]":                       `tools.0.configs.0.allowed_domains.0: IP addresses are not supported; provide a plain hostname like "example.com"`,
		"user_location: {type: approximate, country: ZZ}":    "tools.0.configs.0.user_location.country: not a country the search provider supports",
	} {
		if _, err := New(listOf(t, withConfigs("{name: web_search, "+config+"}"))); err == nil || err.Error() != want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestDomainRules(t *testing.T) {
	longest := strings.Repeat(strings.Repeat("a", 62)+".", 4) + "com"
	refused := map[string][]string{
		"": {"example.com", "EXAMPLE.com/", "a_b.example-x.com", "xn--bcher-kva.example", "example.co.uk", "github.io", "1.example.com",
			"local.example.com", "wiki.corp", longest},
		"1 to 255 characters": {"", "a" + longest},
		"has a scheme":        {"https://example.com"},
		"has a port":          {"example.com:443"},
		"has a wildcard":      {"*.example.com"},
		"has credentials":     {"me@example.com", "me:pw@example.com", "1:pw@example.com"},
		"has white space":     {" example.com", "exa mple.com", "example.com\n"},
		"xn-- form":           {"bücher.example", "\u212Aey.com"},
		"must be labels":      {"-a.example.com", "a-.example.com", "a..com", ".example.com", "example.com.", "a+b.com", "/"},
		"IP addresses": {"192.0.2.1", "192.0.2.1:80", "192.0.2.1/", "2001:db8::1", "[2001:db8::1]", "[::1]:80", "::ffff:192.0.2.1", "127.1",
			"2130706433", "0x7F.0x1", "0177.0.0.1"},
		"top-level domain": {"com", "co.uk", "gov.uk", "CO.UK"},
		"single label":     {"intranet"},
		"local name":       {"localhost", "a.localhost", "a.local", "a.b.INTERNAL", "a.localdomain", "a.invalid"},
	}
	for _, tool := range []string{"web_fetch", "web_search"} {
		for _, list := range []string{"allowed_domains", "blocked_domains"} {
			for want, entries := range refused {
				for _, entry := range entries {
					_, err := New(listOf(t, withConfigs(fmt.Sprintf("{name: %s, %s: [first.org, %+q]}", tool, list, entry))))
					if (err == nil) != (want == "") || err != nil && (!strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), list+".1: ")) {
						t.Errorf("%s %q: got %v, want %q", tool, entry, err, want)
					}
				}
			}
		}
	}
}

func TestWebSettings(t *testing.T) {
	verdicts := map[string]string{
		"name: web_fetch, allowed_domains: null, blocked_domains: [a.com]":    "",
		"name: web_fetch, blocked_domains: []":                                "blocked_domains: Empty list",
		"name: web_fetch, allowed_domains: [" + numbered(64, "d%d.com") + "]": "",
		"name: web_fetch, allowed_domains: [" + numbered(65, "d%d.com") + "]": "the most is 64",
		"name: web_fetch, allowed_domains: [example.com, www.example.com]":    "",
		"name: web_fetch, allowed_domains: [a.com, b.com, A.com/]":            `allowed_domains.2: "A.com/" is a duplicate of entry 0`,
		"name: web_fetch, allowed_domains: [127.1]":                           "IP addresses",
		"name: web_fetch, allowed_domains: a.com":                             "expected a list",
		"name: web_fetch, allowed_domains: [null]":                            "expected a string, not null",
		"name: web_fetch, allowed_domains: [example.com/*]":                   "has a path",
		"name: web_fetch, allowed_domains: [example.com/blog]":                "has a path",
		"name: web_fetch, allowed_domains: [example.com//]":                   "has a path",
		"name: web_search, allowed_domains: [a.com/blog, a.com/Blog, a.com]":  "",
		"name: web_search, allowed_domains: ['a.com/a b']":                    "white space",
		"name: web_fetch, max_content_tokens: 50000.0":                        "",
		"name: web_fetch, max_content_tokens: 0":                              "above 0",
		"name: web_fetch, max_content_tokens: 1.5":                            "whole number",
		"name: web_fetch, max_content_tokens: '9'":                            `expected a number, not the string "9"`,
		"name: web_search, max_content_tokens: 9":                             "unknown key",
		"name: web_fetch, user_location: {type: approximate}":                 "unknown key",
		"name: web_fetch, max_uses: 1":                                        "max_uses: this is a Messages API setting",
		"name: web_fetch, citations: {enabled: true}":                         "citations: this is a Messages API setting",
		"name: web_search, cache_control: {type: ephemeral}":                  "cache_control: this is a Messages API setting",
		"name: web_fetch, url_sources: {user_input: none}":                    "cannot enforce",
		"name: web_fetch, allowed_domain: [a.com]":                            "did you mean allowed_domains?",
		"name: bash, allowed_domains: [a.com]":                                "unknown key",
		"name: web_search, user_location: {country: US}":                      "user_location.type: this is required",
	}
	for _, c := range "?#$,|^!" {
		verdicts["name: web_search, blocked_domains: ['a.com/x"+string(c)+"']"] = "in its path"
	}
	for want, places := range map[string][]string{
		"":              {"country: NO", "country: GB", "timezone: UTC", "timezone: America/Port-au-Prince", "timezone: Etc/GMT+5", "city: Köln, region: NRW"},
		"not a country": {"country: us", "country: USA", "country: UK", "country: EU", "country: XX", "country: '840'", "country: ''"},
		"not an IANA":   {"timezone: Mars/Base", "timezone: Local", "timezone: ''", "timezone: america/new_york", "timezone: ../UTC", "timezone: PST"},
	} {
		for _, place := range places {
			verdicts["name: web_search, user_location: {type: approximate, "+place+"}"] = want
		}
	}
	wantVerdicts(t, func(config string) string { return withConfigs("{" + config + "}") }, verdicts)
}

func TestShapeOfTheList(t *testing.T) {
	const custom = "{type: custom, name: t%d, description: d, input_schema: {type: object}}"
	wantVerdicts(t, func(list string) string { return list }, map[string]string{
		"[]":                               "",
		"{}":                               "tools: expected a list",
		"[bash]":                           "tools.0: expected an object",
		"[{name: x}]":                      "tools.0.type: this is required",
		"[{type: agent_toolset_20250101}]": "agent_toolset_20260401",
		"[{type: agent_toolset_20260401}, {type: agent_toolset_20260401}]":     "tools.1: the toolset is in the list already",
		"[{type: agent_toolset_20260401, default_config: {enabled: 'false'}}]": "expected true or false",
		"[{type: agent_toolset_20260401, default_config: {enable: false}}]":    "did you mean enabled?",
		"[{type: mcp_toolset, mcp_server_name: a}]":                            "custom entries",
		withConfigs("{name: bash, type: bash}"):                                "",
		withConfigs("{name: bash, type: read}"):                                "must equal the name",
		withConfigs("{name: Bash}"):                                            "did you mean bash?",
		withConfigs("{enabled: false}"):                                        "name: this is required",
		withConfigs("{name: bash}, {name: bash}"):                              "has an entry already",
		withConfigs("{name: bash, enabled: false, enabled: true}"):             "already set",
		withConfigs("{name: bash, permission_policy: always_ask}"):             "such as {type: always_ask}",
		withConfigs("{name: bash, permission_policy: {type: never}}"):          "use always_allow, always_ask, auto",
		"[" + numbered(256, custom) + "]":                                      "",
		"[{type: agent_toolset_20260401}," + numbered(256, custom) + "]":       "the most is 256",
		"[" + numbered(1, custom) + "," + numbered(1, custom) + "]":            "tools.1.name: another custom tool",
	})
}

func TestCustomTools(t *testing.T) {
	verdicts := map[string]string{
		"name: a, input_schema: {type: object}":                                                        "description: this is required",
		"name: a, description: ' ', input_schema: {type: object}":                                      "description: ",
		"name: a, description: d":                                                                      "input_schema: this is required",
		"name: a, description: d, input_schema: {type: object}, permission_policy: {type: always_ask}": "",
		"name: a, description: d, input_schema: {type: object}, permission_policy: {type: ask}":        "permission_policy.type: ",
		"name: a, description: d, input_schema: {type: object}, enabled: false":                        "unknown key",
	}
	for name, want := range map[string]string{
		"Get-weather_2": "", strings.Repeat("a", 128): "", strings.Repeat("a", 129): "name: ", "a.b": "name: ", "''": "name: ", "bash": "name: ",
		"web_fetch": "name: ", "mcp__a": "name: ", "ant__a": "name: ",
	} {
		verdicts["name: "+name+", description: d, input_schema: {type: object}"] = want
	}
	for schema, want := range map[string]string{
		"type: object, title: T, additionalProperties: false, properties: {a.b-c: {anyOf: [{type: string}]}}": "",
		"type: array": "input_schema", "properties: {}": "input_schema",
		"type: object, properties: {a: {items: {$ref: '#/x'}}}": "$ref",
		"type: object, oneOf: [{}]":                             "oneOf",
		"type: object, anyOf: [{}]":                             "anyOf",
		"type: object, allOf: [{}]":                             "allOf",
		"type: object, properties: {'ids[]': {}}":               "ids[]",
	} {
		verdicts["name: a, description: d, input_schema: {"+schema+"}"] = want
	}
	wantVerdicts(t, func(entry string) string { return "[{type: custom, " + entry + "}]" }, verdicts)
}

func TestALongErrorSaysWhatItLeavesOut(t *testing.T) {
	_, err := New(listOf(t, "["+numbered(25, "%d")+"]"))
	if err == nil || strings.Count(err.Error(), "\n") != maxListed || !strings.Contains(err.Error(), "and 5 more") {
		t.Errorf("got %v", err)
	}
}
