package toolset

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/envworker/envworker/tools"
	"github.com/envworker/envworker/tools/web"
)

type failer interface{ Fatal(...any) }

var served = append(tools.Sandboxed(), web.FetchDefinition(), web.SearchDefinition(),
	tools.Definition{Name: "docs_find", Description: "From the server."})

// sessionOf makes a session from the coordinator's list, and an ID, a parent and a list for each thread.
func sessionOf(t failer, list string, threads ...string) *Session {
	s, err := New(listOf(t, list))
	for thread := range slices.Chunk(threads, 3) {
		if err == nil {
			s, err = s.AddThread(thread[0], thread[1], listOf(t, thread[2]))
		}
	}
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func agentOf(t failer, s *Session, thread string) Agent {
	agent, err := s.Agent(thread)
	if err != nil {
		t.Fatal(err)
	}
	return agent
}

// offers lists a thread's tools, with a ? after those that need a confirmation.
func offers(t failer, s *Session, thread string) string {
	var names []string
	agent := agentOf(t, s, thread)
	for _, tool := range agent.Offer(served) {
		names = append(names, tool.Name+map[Permission]string{Ask: "?"}[agent.Grant(tool.Name).Permission])
	}
	return strings.Join(names, " ")
}

func permits(reach Reach, place string) bool {
	target, err := url.Parse("https://" + place)
	return err == nil && reach.Permit(target) == nil
}

// wantReach checks each place, of which those that start with ! must be refused.
func wantReach(t *testing.T, s *Session, thread, tool, places string) {
	t.Helper()
	for place := range strings.FieldsSeq(places) {
		if place, refused := strings.CutPrefix(place, "!"); permits(agentOf(t, s, thread).Grant(tool).Reach, place) == refused {
			t.Errorf("thread %q, %s of %s: want refused = %v", thread, tool, place, refused)
		}
	}
}

func fetching(settings string) string  { return withConfigs("{name: web_fetch, " + settings + "}") }
func searching(settings string) string { return withConfigs("{name: web_search, " + settings + "}") }

func TestWhichToolsAListGives(t *testing.T) {
	const toolset, ask = "[{type: agent_toolset_20260401", "permission_policy: {type: always_ask}"
	for list, want := range map[string]string{
		"null":         "bash read write edit glob grep docs_find",
		"[]":           "",
		toolset + "}]": "bash read write edit glob grep web_fetch web_search",
		toolset + ", default_config: {enabled: false}, configs: [{name: bash, enabled: true}, {name: read, enabled: true}, {name: write, enabled: true}]}]": "bash read write",
		toolset + ", default_config: {enabled: false}, configs: [{name: bash, " + ask + "}]}]":                                                              "",
		toolset + ", default_config: {" + ask + "}, configs: [{name: read, permission_policy: {type: always_allow}}, {name: edit, enabled: true}]}]":        "bash? read write? edit? glob? grep? web_fetch? web_search?",
		withConfigs("{name: bash, permission_policy: {type: auto}}, {name: grep, enabled: false}"):                                                          "bash? read write edit glob web_fetch web_search",
		"[{type: custom, name: docs_find, description: d, input_schema: {type: object}}]":                                                                   "docs_find",
		"[{type: custom, name: the_callers, description: d, input_schema: {type: object}}]":                                                                 "",
	} {
		if got := offers(t, sessionOf(t, list), ""); got != want {
			t.Errorf("%s: got %q, want %q", list, got, want)
		}
	}
}

func TestAFullList(t *testing.T) {
	s := sessionOf(t, `
- type: agent_toolset_20260401
  default_config: {enabled: true, permission_policy: {type: always_allow}}
  configs:
    - {name: bash, permission_policy: {type: always_ask}}
    - name: web_search
      type: web_search
      allowed_domains: [Docs.example.com/, example.org/blog, example.net/a%20b/*]
      user_location: {type: approximate, country: US, timezone: America/Los_Angeles}
    - {name: web_fetch, blocked_domains: [ads.example.com], max_content_tokens: 50000}
- {type: custom, name: docs_find, description: From the list., input_schema: {type: object}}`)
	wantReach(t, s, "", web.SearchName, "docs.example.com DOCS.example.com./x www.docs.example.com:8443 !example.com !api.example.com "+
		"!mydocs.example.com !docs.example.com.example.net example.org/blog www.example.org/blog/1 example.org/blogs example.org/%62log "+
		"!example.org !example.org/Blog !example.org/blog/../admin !example.org/blog/%2e%2e/admin !example.org/?/blog example.net/a%20b/ !example.net/a%20b")
	wantReach(t, s, "", web.FetchName, "example.com example.net !ads.example.com !ADS.example.com. !a.ads.example.com:81 roads.example.com")
	agent := agentOf(t, s, "")
	offered := agent.Offer(served)
	if agent.Grant(web.FetchName).MaxContentTokens != 50000 || agent.Grant(web.SearchName).Location != (web.Location{Country: "US", Timezone: "America/Los_Angeles"}) ||
		!strings.Contains(offered[7].Description, "docs.example.com, example.org/blog") || offered[8].Description != "From the list." {
		t.Errorf("got %+v", offered[6:])
	}
	wantReach(t, sessionOf(t, fetching("allowed_domains: [www.example.com]")), "", web.FetchName, "www.example.com !example.com")
	wantReach(t, sessionOf(t, searching("blocked_domains: [a.com/ads]")), "", web.SearchName, "a.com !a.com/ads/1 !a.com//ads !a.com/x/../ads")
}

func TestThreadsCombineTheirLists(t *testing.T) {
	s := sessionOf(t, fetching("allowed_domains: [a.com, b.com, x.c.com], max_content_tokens: 100"),
		"member", "", fetching("allowed_domains: [x.a.com, c.com, d.com], max_content_tokens: 900"),
		"inner", "member", fetching("blocked_domains: [y.x.a.com]"),
		"innermost", "inner", fetching("blocked_domains: [z.x.a.com]"),
		"plain", "", withConfigs(""),
		"self", "", "{type: self}",
		"called-self", "member", "null")
	wantReach(t, s, "member", web.FetchName, "x.a.com x.c.com !a.com !b.com !c.com !d.com")
	wantReach(t, s, "innermost", web.FetchName, "x.a.com !y.x.a.com !z.x.a.com !b.com")
	wantReach(t, s, "called-self", web.FetchName, "x.a.com !b.com")
	for _, thread := range []string{"", "plain", "self", "never-added"} {
		wantReach(t, s, thread, web.FetchName, "a.com b.com !d.com")
		wantReach(t, s, thread, web.SearchName, "d.com")
	}
	for thread, want := range map[string]int{"": 100, "member": 900, "innermost": 900, "plain": 100, "self": 100, "called-self": 900} {
		if got := agentOf(t, s, thread).Grant(web.FetchName).MaxContentTokens; got != want {
			t.Errorf("%q has max_content_tokens %d, want %d", thread, got, want)
		}
	}

	s, err := s.Update(listOf(t, fetching("blocked_domains: [x.a.com]")))
	if err != nil {
		t.Fatal(err)
	}
	wantReach(t, s, "member", web.FetchName, "c.com d.com !x.a.com !b.com")
	wantReach(t, s, "self", web.FetchName, "e.com !x.a.com")
}

func TestLocationsDoNotMerge(t *testing.T) {
	s := sessionOf(t, searching("user_location: {type: approximate, country: US}"),
		"own", "", searching("user_location: {type: approximate, city: Oslo}"), "called", "own", withConfigs(""), "other", "", withConfigs(""))
	for thread, want := range map[string]web.Location{"own": {City: "Oslo"}, "called": {City: "Oslo"}, "other": {Country: "US"}} {
		if got := agentOf(t, s, thread).Grant(web.SearchName).Location; got != want {
			t.Errorf("%s: got %+v", thread, got)
		}
	}
}

func TestAToolThatReachesNothingStaysOnOffer(t *testing.T) {
	for _, own := range []string{"allowed_domains: [b.com]", "allowed_domains: [a.com/news]", "blocked_domains: [a.com]", "blocked_domains: [a.com/*]"} {
		agent := agentOf(t, sessionOf(t, searching("allowed_domains: [x.a.com/blog]"), "t", "", searching(own)), "t")
		err := agent.Grant(web.SearchName).Reach.Permit(&url.URL{Host: "x.a.com", Path: "/blog"})
		if !errors.Is(err, ErrNoDomain) || !strings.Contains(agent.Offer(served)[7].Description, "No domain is permitted") {
			t.Errorf("%s: got %v", own, err)
		}
	}
}

func TestEachAgentHasItsOwnTools(t *testing.T) {
	const only = "[{type: agent_toolset_20260401, default_config: {enabled: false}, configs: [%s]}]"
	s := sessionOf(t, fmt.Sprintf(only, "{name: read, enabled: true}, {name: web_search, enabled: true}, {name: web_fetch, allowed_domains: [a.com]}"),
		"reader", "", fmt.Sprintf(only, "{name: web_fetch, enabled: true}"), "grader", "", "{type: grader}", "aide", "grader", withConfigs(""))
	for thread, want := range map[string]string{"reader": "web_fetch", "grader": "read", "aide": "bash read write edit glob grep", "self": "read web_search"} {
		if got := offers(t, s, thread); got != want {
			t.Errorf("%s: got %q, want %q", thread, got, want)
		}
	}
	wantReach(t, s, "reader", web.FetchName, "a.com !b.com")
	wantReach(t, s, "grader", web.SearchName, "!a.com")
}

func TestChangesThatAreRefused(t *testing.T) {
	narrow := fetching("allowed_domains: [a.com]")
	s := sessionOf(t, "[]", "t0", "", narrow)
	if again, err := s.AddThread("t0", "", append(listOf(t, narrow), ' ')); again != s || err != nil {
		t.Errorf("adding a thread again: %v", err)
	}
	for i := 1; i < maxCallers; i++ {
		s, _ = s.AddThread(fmt.Sprint("t", i), fmt.Sprint("t", i-1), nil)
	}
	wantReach(t, s, fmt.Sprint("t", maxCallers-1), web.FetchName, "!b.com")
	for _, c := range [][4]string{
		{"t0", "", withConfigs(""), "cannot change"}, {"t0", "t1", narrow, "cannot change"}, {"t1", "t0", "{type: grader}", "cannot change"},
		{"a", "a", "null", "not a thread"}, {"", "", "null", "thread ID"}, {"a", "", "{type: boss}", "use self, grader"},
		{"a", "", fetching("allowed_domains: []"), "Empty list"}, {"a", fmt.Sprint("t", maxCallers-1), "null", "nest at most"},
	} {
		if _, err := s.AddThread(c[0], c[1], listOf(t, c[2])); err == nil || !strings.Contains(err.Error(), c[3]) {
			t.Errorf("%q: got %v", c, err)
		}
	}
	for _, list := range []string{"", "null", "[", "[1]"} {
		if _, err := s.Update(json.RawMessage(list)); err == nil {
			t.Errorf("an update to %q is accepted", list)
		}
	}
}

func TestAStoredListIsCheckedAgain(t *testing.T) {
	data, _ := json.Marshal(sessionOf(t, fetching("allowed_domains: [a.com]"), "t", "", fetching("blocked_domains: [x.a.com]")))
	s := new(Session)
	if err := json.Unmarshal([]byte(strings.Replace(string(data), `"a.com"`, `"com"`, 1)), s); err != nil {
		t.Fatal(err)
	}
	if _, err := s.Agent("t"); err == nil || !strings.Contains(err.Error(), "update the session's tools") {
		t.Errorf("got %v", err)
	}
	s, _ = s.Update(listOf(t, withConfigs("")))
	wantReach(t, s, "t", web.FetchName, "b.com !x.a.com")
	if err := json.Unmarshal([]byte(`{"version":2}`), s); err == nil {
		t.Error("a later version is read")
	}
}

// TestAThreadNeverWidensItsReach compares random trees of threads, stored and updated, with a plain reading of the lists.
func TestAThreadNeverWidensItsReach(t *testing.T) {
	var places []string
	for _, host := range []string{"a.com", "x.a.com", "y.x.a.com", "xa.com", "b.org"} {
		for _, path := range []string{"", "/p", "/p/q", "/r"} {
			places = append(places, host+path)
		}
	}
	type lists struct {
		key     string // empty for a "self" member
		entries []string
	}
	draw := func(t *rapid.T, keys ...string) (lists, string) {
		l := lists{rapid.SampledFrom(keys).Draw(t, "key"), rapid.SliceOfNDistinct(rapid.SampledFrom(places), 1, 5, rapid.ID).Draw(t, "entries")}
		if l.key == "" {
			return l, "{type: self}"
		}
		return l, searching(l.key + ": [" + strings.Join(l.entries, ",") + "]")
	}
	admits := func(l lists, place string) bool {
		host, path, _ := strings.Cut(place, "/")
		return l.key == "" || (l.key == "allowed_domains") == slices.ContainsFunc(l.entries, func(entry string) bool {
			entryHost, entryPath, _ := strings.Cut(entry, "/")
			return strings.HasSuffix("."+host, "."+entryHost) && strings.HasPrefix(path, entryPath)
		})
	}
	rapid.Check(t, func(t *rapid.T) {
		ids, parents, own := []string{""}, map[string]string{}, map[string]lists{}
		var threads []string
		for i := range rapid.IntRange(1, 6).Draw(t, "threads") {
			id, source := fmt.Sprint("t", i), ""
			parents[id] = rapid.SampledFrom(ids).Draw(t, "parent")
			own[id], source = draw(t, "allowed_domains", "blocked_domains", "")
			ids, threads = append(ids, id), append(threads, id, parents[id], source)
		}
		_, first := draw(t, "allowed_domains", "blocked_domains")
		current, source := draw(t, "allowed_domains", "blocked_domains")
		s, _ := sessionOf(t, first, threads...).Update(listOf(t, source))
		if data, _ := json.Marshal(s); json.Unmarshal(data, s) != nil {
			t.Fatal("the session cannot be read back")
		}
		for _, id := range ids {
			reach, callers := agentOf(t, s, id).Grant(web.SearchName).Reach, agentOf(t, s, parents[id]).Grant(web.SearchName).Reach
			somewhere := false
			for _, place := range append(places, "elsewhere.net") {
				want := permits(callers, place) && admits(own[id], place) && admits(current, place)
				if id == "" {
					want = admits(current, place)
				}
				if permits(reach, place) != want {
					t.Fatalf("thread %q, %s: want %v", id, place, want)
				}
				somewhere = somewhere || want
			}
			if reach.Nowhere() == somewhere {
				t.Fatalf("thread %q: Nowhere is %v", id, reach.Nowhere())
			}
		}
	})
}
