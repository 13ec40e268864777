package fs

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	gitDir         = ".git"
	ignoreFile     = ".gitignore"
	maxIgnoreBytes = 1 << 20
)

// ignores are the git rules that apply to the entries of one directory. The zero value is for outside a repository,
// where a .gitignore means nothing.
type ignores struct {
	inRepo bool
	rules  []rule // the last to match decides
}

type rule struct {
	cursor
	negated, dirsOnly bool
}

// ignoresAbove returns the rules that dir inherits from the directories around it.
func ignoresAbove(dir string, failed *unreadable) (ig ignores) {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return ig // the walk reports it
	}
	above := "/"
	for name := range strings.SplitSeq(dir[1:], "/") {
		_, err := os.Lstat(join(above, gitDir))
		ig = ig.load(above, err == nil, true, failed).enter(name)
		above = join(above, name)
	}
	return ig
}

// load adds the rules that dir itself has. A repository inside another starts afresh.
func (ig ignores) load(dir string, hasGit, hasIgnoreFile bool, failed *unreadable) ignores {
	if hasGit {
		ig = ignores{inRepo: true, rules: readRules(join(dir, gitDir+"/info/exclude"), failed)}
	}
	if ig.inRepo && hasIgnoreFile {
		ig.rules = append(ig.rules, readRules(join(dir, ignoreFile), failed)...)
	}
	return ig
}

func (ig ignores) excludes(name string, isDir bool) bool {
	for _, r := range slices.Backward(ig.rules) {
		if r.dirsOnly && !isDir {
			continue
		}
		if matched, _ := r.pattern.step(r.at, name, false); matched {
			return !r.negated
		}
	}
	return false
}

// enter returns the rules that a subdirectory inherits.
func (ig ignores) enter(name string) ignores {
	inside := ignores{inRepo: ig.inRepo, rules: make([]rule, 0, len(ig.rules))}
	for _, r := range ig.rules {
		if _, r.at = r.pattern.step(r.at, name, true); r.at != 0 {
			inside.rules = append(inside.rules, r)
		}
	}
	return inside
}

func readRules(path string, failed *unreadable) (rules []rule) {
	file, info, err := openRegular(path, os.O_RDONLY)
	if err != nil {
		if errors.Is(err, os.ErrPermission) {
			failed.add(path, os.ErrPermission)
		}
		return nil
	}
	defer file.Close()
	if info.Size() > maxIgnoreBytes {
		failed.add(path, errors.New("over 1 MiB of ignore rules"))
		return nil
	}
	data, err := io.ReadAll(io.LimitReader(descriptor(file.Fd()), maxIgnoreBytes))
	if err != nil {
		failed.add(path, err)
	}
	for line := range strings.SplitSeq(strings.TrimPrefix(string(data), utf8Mark), "\n") {
		if r, ok := parseRule(strings.TrimSuffix(line, "\r")); ok {
			rules = append(rules, r)
		}
	}
	return rules
}

func parseRule(line string) (r rule, ok bool) {
	text := strings.TrimRight(line, " ")
	if backslashes := len(text) - len(strings.TrimRight(text, `\`)); backslashes%2 == 1 && text != line {
		text += " "
	}
	if strings.HasPrefix(text, "#") {
		return r, false
	}
	text, r.negated = strings.CutPrefix(text, "!")
	text, r.dirsOnly = strings.CutSuffix(text, "/")
	if text == "" || strings.HasSuffix(text, "/") || strings.Contains(text, "//") {
		return r, false
	}
	if !strings.Contains(text, "/") {
		text = anyDepth + "/" + text
	}
	p, err := newPattern(text)
	r.cursor = cursor{p, p.start()}
	return r, err == nil // in git too, a malformed rule matches nothing
}
