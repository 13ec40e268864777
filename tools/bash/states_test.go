//go:build linux

package bash

import (
	"strings"
	"testing"
)

type step struct {
	command string
	isError bool
	pattern string
}

func gives(command, pattern string) step { return step{command, false, pattern} }
func fails(command, pattern string) step { return step{command, true, pattern} }
func quiet(command string) step          { return gives(command, `\(no output\)`) }

const lost = `\[[^\n]*The new shell has[^\n]*\]\n`

// Each case starts in a shell with a directory, an export and a plain variable. At its end, all three must be there,
// or only the first two if the shell was lost, and the loss must not be told a second time.
func TestShellStates(t *testing.T) {
	t.Parallel()
	const unknown = lost + `.*\[exit code unknown\]`
	kept := map[string][]step{
		"functions and arrays": {quiet(`f() { echo "${m[$1]}"; }; declare -A m=([a]=b)`), gives(`f a`, `b`)},
		"the last status":      {fails(`(exit 42)`, `\[exit code 42\]`), gives(`echo $?; declare -F`, `42`), gives(`echo $?`, `0`)},
		"order of streams":     {fails(`echo a; echo b >&2; printf c >/dev/stderr; false`, `a\nb\nc\n\[exit code 1\]`)},
		"text as typed": {
			gives("cat <<'E'\n\t$x '\\ !!\nE", "\t\\$x '\\\\ !!"), gives(`echo é\'"#" # no`, `é'#`), quiet("\n#\n"),
			fails(`-n`, `.*-n: command not found.*`), gives("printf %s '\x01\x7f\r' | od -An -tx1", ` 01 7f 0d`),
		},
		"a huge command": {gives("printf %s '"+strings.Repeat("x", 300_000)+"' | wc -c", `300000`)},
		"a NUL":          {fails("touch ran; echo \x00", `The command did not run.*NUL.*`), quiet(`[[ ! -e ran ]]`)},
		"unfinished syntax": {
			fails(`echo "a`, `.*unexpected EOF.*`), fails(`if true; then`, `.*unexpected end.*`), fails(`}`, `.*syntax error.*`),
			gives("cat <<E\nx", `.*x`), gives(`echo a\`, `a\\?`),
		},
		"an unclosed substitution": {
			fails(`echo $(`, `.*unexpected EOF.*`), fails(`echo "$(`, `.*unexpected EOF.*`), gives("cat <<E\nx", `.*x`),
			gives(`echo "$(echo "$(echo "$(echo "$(echo "$(echo "$(echo 'deep')")")")")")"`, `deep`),
		},
		"errors that drop a line": {fails(`echo $((1/0))`, `.*division by 0.*`), fails(`shift 1 2`, `.*too many.*`)},
		"no input":                {gives(`cat; read -r x || echo end`, `end`), fails(`: </dev/tty`, `.*/dev/tty.*`)},
		"break and return":        {gives(`break; continue 2; return; echo on`, `.*on`)},
		"set -e": {
			quiet(`set -euo pipefail`), fails(`false && true`, `\[exit code 1\]`), gives(`echo $?`, `1`),
			fails(`! true`, `\[exit code 1\]`), fails(`[[ a = b ]] && true`, `\[exit code 1\]`),
		},
		"set -x":      {quiet(`set -x`), gives(`echo a`, `\++ echo a\na`), gives(`set +x`, `\++ set \+x`)},
		"set -v":      {quiet(`set -v`), gives(`echo a`, `echo a\na`), gives(`set +v`, `set \+v`)},
		"odd options": {quiet(`set -afkmCpH -o history; shopt -s nullglob failglob extglob lastpipe`), gives(`echo 'a!b'`, `a!b`)},
		"posix mode":  {quiet(`set -o posix`), fails(`(exit 2)`, `\[exit code 2\]`)},
		"status 2 in strict mode": {
			quiet(`set -Eeuo pipefail; trap 'touch trapped' ERR`), fails(`(exit 2) && true`, `\[exit code 2\]`),
			gives(`echo $? ${-//[^e]}; ls; declare -F`, `2 e`),
		},
		"an ERR trap": {quiet(`trap 'echo trapped' ERR`), fails(`false`, `trapped\n\[exit code 1\]`), gives(`echo a`, `a`)},
		"a DEBUG trap": {
			gives(`trap 'echo D' DEBUG; echo a`, `D\na`), gives(`echo b`, `(D\n){1,2}b`), gives(`trap - DEBUG`, `D(\nD)?`),
		},
		"shadowed builtins": {
			quiet(`shopt -s expand_aliases; alias builtin=false eval=false printf=false pwd=false`),
			quiet(`function eval { exit; }; function printf { exit; }; function declare { exit; }; function : { exit; }`),
			fails(`false`, `\[exit code 1\]`),
		},
		"odd variables": {quiet(`IFS=',s\'; unset PATH HOME OLDPWD; readonly REPLY _x=1; TMOUT=1; PS4='$(exit)'`)},
		"redirections": {
			quiet(`exec >/dev/null 2>&1; echo hidden`), gives(`echo a; echo b >&2`, `a\nb`),
			quiet(`exec <&- >&- 2>&-`), gives(`cat; echo c`, `c`), quiet(`exec </dev/zero`), gives(`wc -c`, `0`),
		},
		"descriptors of its own": {
			quiet(`exec 3>a 9>b 10>c 11>d 12>e 200>f 255>g {n}>h`),
			gives(`for fd in 3 9 10 11 12 200 255 $n; do echo -n . >&$fd; done; cat [a-h]`, `\.{8}`),
		},
		"none of our descriptors": {gives(`ls /proc/self/fd`, `0\n1\n2\n3`)},
		"noise on the report pipe": {
			gives(`{ head -c 200000 /dev/urandom; printf '\0k1,0,,\0/\0'; } >&242; echo a`, `a`), quiet(`exec 242>/dev/null`),
		},
		"stdout left non-blocking": {
			quiet(`dd if=/dev/null oflag=nonblock status=none`), gives(`grep flags /proc/self/fdinfo/1`, `flags:\s+01`),
		},
		"lower limits":         {quiet(`ulimit -n 24 -f 0 -c 0 -x 5`), gives(`echo a | cat`, `a`)},
		"a stopped shell":      {gives(`kill -STOP $$; echo on`, `on`)},
		"a replaced directory": {quiet(`rm -r "$PWD"; mkdir "$PWD"; touch "$PWD/new"`), gives(`ls`, `new`)},
		"bytes and colours": {
			gives(`printf '\360\237'; sleep 0.05; printf '\230\200 \377\0.'`, "😀 \uFFFD\uFFFD\\."),
			gives(`printf '\033[1;3'; sleep 0.05; printf '2mgreen\033(B\033[m\033[K'`, `green`),
		},
		"the first to be killed for memory": {gives(`cat /proc/self/oom_score_adj`, `1000`)},
	}
	replaced := map[string][]step{
		"exit":                 {fails(`cd /; export E=no; sleep 60 & echo bye; exit 7`, lost+`bye\n\[exit code 7\]`)},
		"exit 0":               {gives(`exit 0`, lost+`\(no output\)`)},
		"exec":                 {fails(`exec sh -c 'sleep 0.1; echo late; exit 3'`, lost+`late\n\[exit code 3\]`)},
		"exec bash":            {gives(`exec bash`, lost+`\(no output\)`)},
		"set -e":               {fails(`set -e; false; echo no`, lost+`\[exit code 1\]`)},
		"set -e, earlier":      {quiet(`set -e; trap 'echo tidy >&2' EXIT`), fails(`false; echo no`, lost+`tidy\n\[exit code 1\]`)},
		"set -u":               {fails(`set -u; echo $nothing`, lost+`.*unbound variable\n\[exit code 1\d*\]`)},
		"set -n":               {fails(`set -n`, unknown)},
		"set -t":               {gives(`set -t`, lost+`\(no output\)`)},
		"killed":               {fails(`kill -KILL $$`, `\[The shell was ended by signal 9.*\[exit code 137\]`)},
		"its group signalled":  {fails(`kill 0; sleep 60`, lost+`.*\[exit code 143\]`)},
		"builtin shadowed":     {fails(`builtin() { :; }`, unknown)},
		"printf disabled":      {fails(`enable -n printf`, unknown)},
		"every command vetoed": {fails(`shopt -s extdebug; trap false DEBUG`, unknown)},
		"output pipe closed":   {fails(`exec 241>&-`, unknown)},
		"report pipe closed":   {fails(`exec 242>&-`, unknown)},
		"no descriptors left":  {fails(`ulimit -n 4`, unknown)},
		"odd exports": {
			quiet(`export A=$'\xff\n\'"$x\\ declare -x' B; export -n HOME; unset GIVEN; declare -rx R=1; declare -ax L=(1 2)`),
			quiet(`export SHELLOPTS BIG=$(printf %0100000d 0)`), gives(`exit`, lost+`.*`),
			gives(`[[ $A = $'\xff\n\'"$x\\ declare -x' ]] && echo "${GIVEN-unset} ${B-unset} $R ${L[1]} ${#BIG}"`, `unset unset 1 2 100000`),
		},
	}
	for plain, cases := range map[string]map[string][]step{"plain": kept, "": replaced} {
		for name, steps := range cases {
			for way, from := range map[string]int{"": bulkBytes, "-bulk": 0} {
				t.Run(name+way, func(t *testing.T) {
					t.Parallel()
					s := newSession(t)
					s.bulkBytes = from
					s.ok(`mkdir $'a\n b' && cd $'a\n b' && export E=exported; V=plain`)
					for _, step := range append(steps, gives(`echo "${PWD##*/}|$E|${V-}"`, `a\n b\|exported\|`+plain)) {
						want(t, s.call(t.Context(), "", input{Command: step.command}), step.isError, step.pattern)
					}
				})
			}
		}
	}
}

func TestALongCommandIsReadInBulk(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	s.ok(`set -a`)
	long := ": '" + strings.Repeat("é\x01\x7f\\\n", 40_000) + "'; "
	want(t, s.call(t.Context(), "", input{Command: long + `grep syscr /proc/$$/io`}), false, `syscr: \d{1,4}`)
	s.ok(`enable -n read`)
	want(t, s.call(t.Context(), "", input{Command: long + `echo x >>count; cat count`}), false, lost+`x`)
}

func TestDeathBetweenCallsIsToldOnce(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	s.ok(`export A=1; echo $$ >shell; (until [[ -e go ]]; do sleep 0.01; done; kill -KILL $$) &`)
	s.call(t.Context(), "other", input{Command: "touch go"})
	s.awaitGone("shell")
	want(t, s.call(t.Context(), "", input{Command: "echo $A"}), false, `\[Since the last command.*signal 9.*\]\n1`)
	want(t, s.call(t.Context(), "", input{Command: "echo $A"}), false, `1`)
}

func TestShellThatDiesUnreadHandsTheCommandOn(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	s.ok("true")
	shell := s.threads[""].shell
	shell.signal(9) // the next call may or may not begin before the reaper has seen this
	want(t, s.call(t.Context(), "", input{Command: "echo x >>count; cat count"}), false, `\[Since the last command.*\]\nx`)
}

func TestMissingDirectory(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	s.ok(`mkdir d; cd d; rmdir ../d`)
	want(t, s.call(t.Context(), "", input{Command: "echo here; exit"}), false, lost+`here`)
	want(t, s.call(t.Context(), "", input{Command: "pwd"}), false, `\[The directory .*/d" is gone.*\]\n/.*/workspace`)
	s.ok(`rm -r "$PWD"`)
	want(t, s.call(t.Context(), "", input{Command: "touch f; ls"}), false, `f`)
}

func TestHugeExportsAreDroppedAloud(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	s.ok(`cd /usr; printf -v BIG %05000000d 0; export BIG`)
	s.ok(`exit`)
	want(t, s.call(t.Context(), "", input{Command: `echo $PWD ${#BIG} $GIVEN; env >/dev/null`}), false, `\[.*not restored\]\n/usr 0 1`)
}
