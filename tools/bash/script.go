//go:build linux

package bash

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"
)

// This file holds all that we say to a shell, and the parser for what it says back.
//
// The shell is not interactive, and reads its script from a pipe, a byte at a time, so the lines here are short. They
// use \builtin, which passes over aliases and functions. Its own stdout and stderr are /dev/null, which hides what set
// -x, set -v and DEBUG traps print about our lines. It has three more descriptors:
//
//	241  the output pipe, each command's stdout and stderr
//	242  the report pipe
//	243  /dev/null, each command's stdin
//
// They are high because bash saves a descriptor above the one that replaces it: 3 to 240 stay free for commands.

// maxReportBytes is twice what the kernel lets a program be started with, by default.
const maxReportBytes = 4 << 20

// prologue moves descriptors 3, 4 and 5 to their places. It copies them from the descriptors in which bash saves a
// redirected one, as that is the only way to have them closed on exec.
const prologue = `{ exec 241>&10 242>&11 243<&12; } 3<&- 4>&- 5>&-` + "\n" + `exec 3<&- 4>&- 5>&-` + "\n"

// confine makes a shell and its children the first to be killed for memory, and keeps process slots free for us.
func confine(maxProcesses int) string {
	script := `\builtin echo 1000 >/proc/self/oom_score_adj` + "\n"
	if maxProcesses > 0 {
		script += `\builtin ulimit -u ` + strconv.Itoa(maxProcesses) + "\n"
	}
	return script
}

// evaluate runs the command that a word expands to, with its descriptors attached afresh. On the left of &&, a
// failure of the whole does not set off set -e or an ERR trap a second time, and under builtin both still
// work inside.
//
// The braces keep the output attached for an EXIT trap after set -e. With set -x on they would show our line.
func evaluate(word string, tracing bool) string {
	line := `\builtin eval -- ` + word
	if !tracing {
		line = "{ " + line + ";}"
	}
	return line + ` <&243 >&241 2>&241&&\builtin :` + "\n"
}

// inBulk has the shell take text in large reads. The word then expands to the text once, and leaves 0 in its variable,
// which set -a would export. The text travels as ASCII, since read counts in the characters of the shell's locale. A shell
// that cannot take all of it exits, or it would run the rest.
func inBulk(text string) (script, word string) {
	const digits = "0123456789abcdef"
	ascii := make([]byte, 0, len(text)+len(text)/8)
	for _, b := range []byte(text) {
		if b == '\\' || b < ' ' || b > '~' {
			ascii = append(ascii, '\\', 'x', digits[b>>4], digits[b&15])
		} else {
			ascii = append(ascii, b)
		}
	}
	take := `\builtin read -rN` + strconv.Itoa(len(ascii)) + ` __bulk&&\builtin printf -v __bulk %b "$__bulk"||\builtin exit`
	return take + "\n" + string(ascii), `"$__bulk${0:0:(__bulk=0)}"`
}

// askReport makes the shell write this, where | is a NUL: |KEY,STATUS,x,|DIRECTORY\nEXPORTS|
//
// The x is there if set -x is on. The line has no quotes: see resetParser.
// It is on a line of its own, since some errors make bash drop the rest of a line. It uses every descriptor, so that a
// shell which has lost one gives no report. The shell reads the blank line at the end only when all the rest is done.
func askReport(key string) string {
	return `\builtin printf \\0%s\\0 ` + key + `,$?,${-//[^x]}, <&243 2>&241 >&242;` +
		`\builtin pwd>&242;\builtin declare -px>&242;\builtin printf \\0 >&242` + "\n\n"
}

// resetParser must follow a syntax error, before the shell reads a quote. After an unclosed $( in eval, some releases of
// bash 5.2 would write that quote outside a buffer and crash later. A plain syntax error puts them right.
// It would end the shell under set -e, and in POSIX mode unless it is run through command.
const resetParser = `__reset(){ \builtin unset -f __reset;\builtin test $BASH_VERSINFO${BASH_VERSINFO[1]} = 52&&` +
	`\builtin local -&&\builtin set +e&&\builtin command eval \);};__reset&&\builtin :` + "\n"

// syntaxErrorStatus is what eval returns for a syntax error.
const syntaxErrorStatus = 2

// setStatus gives $? the value that the last command left there.
func setStatus(status int) string {
	if status == 0 {
		return ""
	}
	return fmt.Sprintf(`__status(){ \builtin unset -f __status;\builtin return %d;};__status&&:`+"\n", status)
}

func changeDir(dir string) string { return `\builtin cd -- ` + quote(dir) + `&&\builtin :` + "\n" }

// restoreExports replaces the variables of env, with which a shell was started, by the exports of a report.
func restoreExports(env []string, exports string) string {
	script := `\builtin unset -v --`
	for _, entry := range env {
		name, _, _ := strings.Cut(entry, "=")
		script += " " + quote(name)
	}
	return script + "\n" + `\builtin eval -- ` + quote(exports) + "\n"
}

func quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

// A report is how a command left the shell.
type report struct {
	status   int
	tracing  bool // set -x is on
	dir      string
	exports  string // as commands that declare them
	tooLarge bool   // the exports did not fit in maxReportBytes
}

// reportParser finds a report in what comes from the report pipe, on which a command could have written anything.
type reportParser struct {
	key      string
	field    []byte  // since the last NUL
	overflow bool    // field has been cut
	head     *report // set if the last field was the one with the key
}

// feed takes the next bytes, and returns the report once it is whole.
func (p *reportParser) feed(data []byte) (done report, whole bool) {
	for {
		part, rest, ended := bytes.Cut(data, []byte{0})
		room := maxReportBytes - len(p.field)
		p.field = append(p.field, part[:min(len(part), room)]...)
		p.overflow = p.overflow || len(part) > room
		if !ended {
			return report{}, false
		}
		field, overflow := string(p.field), p.overflow
		p.field, p.overflow, data = p.field[:0], false, rest
		if p.head != nil {
			return p.head.withBody(field, overflow), true
		}
		if parts := strings.SplitN(field, ",", 4); len(parts) == 4 && parts[0] == p.key {
			if status, err := strconv.ParseUint(parts[1], 10, 8); err == nil {
				p.head = &report{status: int(status), tracing: parts[2] == "x"}
			}
		}
	}
}

func (r report) withBody(body string, tooLarge bool) report {
	end := strings.Index(body, "\ndeclare -")
	switch {
	case end < 0:
		r.dir = strings.TrimSuffix(body, "\n")
	case tooLarge:
		r.dir, r.tooLarge = strings.Clone(body[:end]), true
	default:
		r.dir, r.exports = body[:end], body[end+1:]
	}
	return r
}
