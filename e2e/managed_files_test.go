package e2e

import (
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/e2e/standin"
	"github.com/envworker/envworker/tools"
)

func managedHolds(t *testing.T, store *standin.Store, want map[string]string) {
	t.Helper()
	if got := store.Contents(); !maps.Equal(got, want) {
		t.Errorf("the store holds %q, want %q", got, want)
	}
}

func TestManagedSkillsAndMemory(t *testing.T) {
	t.Parallel()
	type files = map[string]string
	m := newManagedRig(t, standin.Options{}, managedNoPool+"managed: {memory_sync: 1ms}\n"+
		"profiles: {builder: {image: "+rig.DebianImage(t, "builder")+"}}").start()

	managedCases{
		"skills are installed, and cached by version": func(t *testing.T, m *managedRig) {
			greet := m.NewSkill("greet", files{"bin/run.sh": "#!/bin/sh\necho one\n", "old.md": ""})
			spec := standin.Spec{Skills: []*standin.Skill{greet}, SubagentSkills: []*standin.Skill{greet, m.NewSkill("helper", files{"SKILL.md": "helps\n"})}}
			downloads := m.Inject(standin.Fault{Route: standin.DownloadSkill, ID: greet.ID})
			s, other := m.session(t, spec), m.session(t, spec)
			for _, s := range []*managedSession{s, other} {
				s.expect("/workspace/skills/greet/bin/run.sh; cat skills/helper/SKILL.md; test ! -x skills/helper/SKILL.md", "one\nhelps")
			}
			s.finish()
			greet.Publish(files{"bin/run.sh": "#!/bin/sh\necho two\n"})
			if s.expect("skills/greet/bin/run.sh; ls skills/greet", "two\nbin"); downloads.Hits() != 2 {
				t.Errorf("%d downloads of two versions", downloads.Hits())
			}
		},
		"a skill that fails is named, and tried again": func(t *testing.T, m *managedRig) {
			skill := m.NewSkill("late", files{"SKILL.md": "here\n"})
			outage := m.Inject(standin.Fault{Route: standin.GetSkill, ID: skill.ID, Status: http.StatusBadGateway})
			s := m.session(t, standin.Spec{Skills: []*standin.Skill{skill}})
			rig.Contains(t, s.output("echo hi"), skill.ID, "could not be installed", "502", "hi")
			outage.Lift()
			s.expect("cat skills/late/SKILL.md", "here")
		},
		"two sessions share a store": func(t *testing.T, m *managedRig) {
			notes := m.NewStore("notes", files{"/a.md": "one\n", "/old.md": "stale\n"})
			spec := standin.Spec{Stores: []*standin.Store{notes}}
			first, second := m.session(t, spec), m.session(t, spec)
			second.expect("cd /mnt/memory/notes; ls -A", ".anthropic-memory-store\na.md\nold.md")
			first.expect("cd /mnt/memory/notes; echo two >> a.md; rm old.md", tools.NoOutput)
			first.result(first.Start(standin.Use{Name: "write", Input: rig.Input{"file_path": notes.MountPath + "/deep/é.md", "content": "new"}}))
			managedHolds(t, notes, files{"/a.md": "one\ntwo\n", "/deep/é.md": "new"})
			rig.Eventually(t, "the other's changes", func() bool { return second.output("cat *.md deep/*") == "one\ntwo\nnew" })
		},
		"no file is replaced under a running command": func(t *testing.T, m *managedRig) {
			notes := m.NewStore("notes", files{"/a.md": "one\n"})
			s := m.session(t, standin.Spec{Stores: []*standin.Store{notes}})
			call := s.running("cat /mnt/memory/notes/a.md")
			notes.Put("/a.md", "two\n")
			for range 5 {
				s.result(s.beside("true"))
				time.Sleep(20 * time.Millisecond) // as the model reads the result
			}
			s.beside("touch go")
			s.gives(call, "one")
		},
		"the store wins a conflict, and the loser is kept": func(t *testing.T, m *managedRig) {
			notes := m.NewStore("notes", files{"/a.md": "one\n"})
			s := m.session(t, standin.Spec{Stores: []*standin.Store{notes}})
			slow := m.Inject(standin.Fault{Route: standin.UpdateMemory, ID: notes.ID, Status: http.StatusTooManyRequests, RetryAfter: 2 * time.Second})
			call := s.bash("echo mine > /mnt/memory/notes/a.md")
			managedAwaitHits(t, slow, 1)
			notes.Put("/a.md", "theirs\n")
			slow.Lift()
			rig.Contains(t, s.result(call).Text(), "/mnt/memory/notes/a.md changed in the memory store too", tools.SpillDir+"/memory/notes/")
			s.expect("cat /mnt/memory/notes/a.md "+tools.SpillDir+"/memory/notes/*/a.md", "theirs\nmine")
			managedHolds(t, notes, files{"/a.md": "theirs\n"})
		},
		"any user can write a store, and none a read-only one": func(t *testing.T, m *managedRig) {
			for _, profile := range []string{"default", "builder"} {
				notes, rules := m.NewStore("notes", files{"/d/a.md": "one\n"}), m.NewStore("rules", files{"/deep/r.md": "be kind\n"})
				s := m.session(t, standin.Spec{
					Stores: []*standin.Store{notes}, ReadOnlyStores: []*standin.Store{rules}, Metadata: files{"envworker.profile": profile},
					Skills: []*standin.Skill{m.NewSkill("greet", files{"run.sh": "#!/bin/sh\necho hello\n"})},
				})
				s.expect("skills/greet/run.sh; cd /mnt/memory; cat rules/deep/r.md | tee -a notes/d/a.md notes/d/b.md", "hello\nbe kind")
				managedHolds(t, notes, files{"/d/a.md": "one\nbe kind\n", "/d/b.md": "be kind\n"})
				s.fails(s.bash("echo x > rules/deep/r.md"), "Read-only file system")
				s.fails(s.Start(standin.Use{Name: "write", Input: rig.Input{"file_path": "/mnt/memory/rules/new", "content": "x"}}), "only")
				rules.Put("/deep/r.md", "be brief\n")
				rig.Eventually(t, "the new rule", func() bool { return s.output("cat rules/deep/r.md") == "be brief" })
			}
		},
		"changes made after the token expired are saved by the next item": func(t *testing.T, m *managedRig) {
			notes := m.NewStore("notes", nil)
			s := m.session(t, standin.Spec{Stores: []*standin.Store{notes}})
			s.expect("cd /mnt/memory/notes", tools.NoOutput)
			s.ExpireTokens()
			rig.Contains(t, s.output("echo kept > a.md"), "not saved yet", "401")
			s.finish()
			s.output("true")
			managedHolds(t, notes, files{"/a.md": "kept\n"})
		},
		"no credential is inside, and links lead nowhere on the host": func(t *testing.T, m *managedRig) {
			host := rig.TempDir(t)
			rig.Check(t, os.WriteFile(filepath.Join(host, "private"), []byte("the host's"), 0o644))
			notes, skill := m.NewStore("notes", files{"/d/a": "1", "/keep": "2"}), m.NewSkill("greet", files{"a": "1"})
			s := m.session(t, standin.Spec{Stores: []*standin.Store{notes}, Skills: []*standin.Skill{skill}})
			if found := s.output("cat /proc/[0-9]*/{environ,cmdline} 2>&1; grep -r '' /mnt /workspace /run /tmp 2>&1"); !strings.Contains(found, "/d/a:1") ||
				strings.Contains(found, standin.Key) || strings.Contains(found, standin.TokenPrefix) {
				t.Errorf("the sandbox has %q", found)
			}
			rig.Contains(t, s.output("h="+host+"; rm -r skills; ln -s $h skills; cd /mnt/memory/notes; rm -r d; ln -s $h d; ln -s $h/private leak"),
				"notes/leak is not saved")
			s.finish()
			notes.Put("/d/planted", "x")
			skill.Publish(files{"a": "2"})
			s.output("true")
			managedHolds(t, notes, files{"/keep": "2", "/d/planted": "x"})
			if entries, err := os.ReadDir(host); err != nil || len(entries) != 1 {
				t.Errorf("the host's directory has %v, %v", entries, err)
			}
		},
	}.run(t, m)
}
