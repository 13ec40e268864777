package fs

import (
	"os"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func sorted(lines string) string {
	return strings.Join(slices.Sorted(strings.SplitSeq(lines, "\n")), "\n")
}

func TestGlob(t *testing.T) {
	ts := newTools(t)
	for _, name := range []string{"a.go", ".env", "é.md", "{x}", "src/b.go", "src/c/d.go", "src/c/e.ts", "web/[id]/p.ts"} {
		ts.put(t, name, "")
	}
	ts.sh(t, "ln -s src/c link; ln -s . loop; ln -s gone broken")
	for pattern, want := range map[string]string{
		"*.go":                  "a.go",
		"./**/*.go":             "a.go src/b.go src/c/d.go",
		"**/**/c/**":            "src/c/d.go src/c/e.ts",
		"{*.go,src/**/*.t{s,}}": "a.go src/c/e.ts",
		"{a,?}.go":              "a.go",
		"?.md":                  "é.md",
		"*env":                  ".env",
		"**/*.{ts}":             "src/c/e.ts web/[id]/p.ts",
		"{x}":                   "{x}",
		"[!b-z].[[:alpha:]]o":   "a.go",
		"*/":                    "src web",
		"l*k/*.ts":              "link/e.ts",
		"web/[id]/*":            "web/[id]/p.ts",
		`web/\[id\]/*`:          "web/[id]/p.ts",
		"src/../*.go":           "src/../a.go",
		ts.Dir + "/src/*.go":    "src/b.go",
		"broken":                "broken",
		"missing/*":             noMatches,
		"a.go/*":                noMatches,
	} {
		equal(t, strings.ReplaceAll(sorted(ts.ok(t, "glob", input{"pattern": pattern})), "\n", " "), want)
	}
}

func TestGlobGivesTheNewest(t *testing.T) {
	ts := newTools(t)
	ts.sh(t, `mkdir {1..9}; touch -d 2010-01-01 {1..9}/{100..199}.txt; touch -d 2011-01-01 9/150.txt; touch 5/199.txt`)
	lines := strings.Split(ts.ok(t, "glob", input{"pattern": "**/*.txt"}), "\n")
	equal(t, strings.Join(lines[:4], " "), "5/199.txt 9/150.txt 1/100.txt 1/101.txt")
	equal(t, strings.Join(lines[199:], " "), "2/197.txt [700 more (of 900); narrow the pattern or the path]")
}

func TestIgnoreRulesAgreeWithGit(t *testing.T) {
	t.Parallel()
	ts := newTools(t)
	ts.sh(t, "git init -q --template= .; mkdir .git/info")
	for _, dir := range []string{"", "a/", "a/b/", "a/b/a/", "b/", "b/ab.o/"} {
		for _, name := range []string{"c", "c.o", "ab", "#c", "!c", "c ", "[c]", "C1"} {
			ts.put(t, dir+name, "needle\n")
		}
	}
	part := rapid.SampledFrom([]string{
		"a", "b", "c", "*", "**", "*.o", "a*", "?", "[a-b]", "[!a]*", "[]c]", "[c", `\[c]`, `\#c`, "#c", `\!c`, `c\ `, "c ",
		"[[:upper:]][[:digit:]]", "{a,b}", "",
	})
	rule := rapid.Custom(func(t *rapid.T) string {
		return rapid.SampledFrom([]string{"", "", "/", "!", "!/"}).Draw(t, "start") +
			strings.Join(rapid.SliceOfN(part, 1, 3).Draw(t, "parts"), "/") + rapid.SampledFrom([]string{"\n", "\r\n", "/\n"}).Draw(t, "end")
	})
	rapid.Check(t, func(t *rapid.T) {
		for _, file := range []string{".git/info/exclude", ".gitignore", "a/.gitignore", "a/b/.gitignore"} {
			ts.put(t, file, strings.Join(rapid.SliceOfN(rule, 0, 4).Draw(t, file), ""))
		}
		want := ts.sh(t, `git ls-files -oz --exclude-standard | tr '\0' '\n' | grep -v gitignore || true`)
		found := func(path string) string {
			return sorted(strings.ReplaceAll(ts.matches(t, "needle", path), ":1:needle", ""))
		}
		equal(t, found(""), sorted(want))
		if inside := slices.DeleteFunc(strings.Split(want, "\n"), func(s string) bool { return !strings.HasPrefix(s, "a/b/") }); len(inside) > 0 {
			equal(t, found("a/b"), sorted(strings.Join(inside, "\n")))
		}
	})
}

func TestIgnoreRulesBelongToOneRepository(t *testing.T) {
	ts := newTools(t)
	for _, name := range []string{"x.log", "out/y", "inner/x.log", "inner/.git"} {
		ts.put(t, name, "word\n")
	}
	ts.put(t, ".gitignore", utf8Mark+"*.log\nout\n")
	equal(t, ts.matches(t, "word", ""), "inner/x.log:1:word\nout/y:1:word\nx.log:1:word")
	must(t, os.Mkdir(ts.Dir+"/.git", 0o777))
	equal(t, ts.matches(t, "word", ""), "inner/x.log:1:word")
	equal(t, ts.matches(t, "word", "out"), "out/y:1:word")
	contains(t, ts.ok(t, "grep", input{"pattern": "absent"}), "no matches", "2 git-ignored")
}
