package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/internal/worker"
)

const useRunc = "set sandbox.runtime to runc or crun, in a current version from your distribution"

// checks need bash and coreutils in the image, or BusyBox.
var checks = []struct {
	name, fix string
	run       func(*examination) error
}{
	{"each has its own namespaces", useRunc, namespaces},
	{"each has its own user IDs, and none is the host's root", useRunc, userIDs},
	{"system calls and privileges are limited", "install an OCI runtime that was built with libseccomp", privileges},
	{"the host's files and variables are out of sight", "remove from sandbox.mounts whatever holds the state directory", hostState},
	{"the host's network is out of reach", useRunc, network},
	{"the workload cannot read or end the guest", useRunc, guest},
	{"the memory limit holds", "boot with swapaccount=1, or with cgroup v2, so that the limit covers swap", memory},
	{"the process limit holds", "enable the pids cgroup controller", processes},
	{"the disk limit holds on each writable path", useRunc, disk},
	{"the CPU limit holds", "use a kernel with CONFIG_CFS_BANDWIDTH", cpu},
	{"an idle sandbox freezes, and wakes intact", "enable the freezer cgroup controller", freezer},
}

func namespaces(e *examination) error {
	first, second := e.sandbox(), e.sandbox()
	for _, kind := range []string{"user", "pid", "mnt", "net", "ipc", "uts"} {
		path := "/proc/self/ns/" + kind
		host, _ := os.Readlink(path) // if this fails, so does the one inside
		a, b := first.output("readlink "+path, time.Minute), second.output("readlink "+path, time.Minute)
		if !strings.HasPrefix(a, kind+":[") || a == b || a == host {
			return fmt.Errorf("the host has %s, and two sandboxes have %.200q and %.200q", host, a, b)
		}
	}
	return nil
}

func userIDs(e *examination) error {
	const command = "read -r _ id _ </proc/self/uid_map; echo $id"
	a, b := e.sandbox().output(command, time.Minute), e.sandbox().output(command, time.Minute)
	if id, _ := strconv.Atoi(a); id == 0 || a == b {
		return fmt.Errorf("root in two sandboxes is the host's user %.200q and %.200q", a, b)
	}
	return nil
}

func privileges(e *examination) error {
	const forbidden = 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_SYS_PTRACE | 1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_NET_RAW | 1<<unix.CAP_MKNOD
	s := e.sandbox()
	return cmp.Or(
		s.expect("cat /proc/self/status", "Seccomp:\t2"),
		s.expect("cat /proc/self/status", "NoNewPrivs:\t1"),
		s.expect(fmt.Sprintf("while read -r key value; do [[ $key = CapBnd: ]] && echo forbidden=$((0x$value & %d)).; done </proc/self/status", forbidden), "forbidden=0."),
	)
}

func hostState(e *examination) error {
	s := e.sandbox()
	name := e.stateDir[strings.LastIndexByte(e.stateDir, '/')+1:] // which we made, so it needs no quoting
	return cmp.Or(
		s.expect("for dir in /* /*/* /*/*/*; do [[ $dir != /proc/* && -e $dir/"+name+" ]] && seen=$dir; done; echo seen=$seen.", "seen=."),
		s.expect("echo names=${!ANTHROPIC_*}${!ENVWORKER_*}${!SUDO_*}.", "names=."),
	)
}

func network(e *examination) error {
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return err
	}
	defer listener.Close()
	s := e.sandbox()
	return cmp.Or(
		s.expect("echo /sys/class/net/*/operstate; cat /sys/class/net/*/operstate | grep -c ^up", "\n0"),
		s.expect(fmt.Sprintf(": </dev/tcp/127.0.0.1/%d", listener.Addr().(*net.TCPAddr).Port), "Connection refused"),
	)
}

func guest(e *examination) error {
	s := e.sandbox()
	return cmp.Or(
		s.expect("cat /proc/1/environ", "Permission denied"),
		s.expect("V=alive; kill -9 1; kill -15 1; sleep 0.1; echo sent", "sent"),
		s.expect("echo $V", "alive"),
	)
}

func memory(e *examination) error {
	s := e.sandbox()
	return cmp.Or(
		s.expect(fmt.Sprintf("(x=1; while ((${#x} < %d)); do x=$x$x; done); echo status $?", 2*testMemory), "ran out of memory"),
		s.expect("echo recovered", "recovered"),
	)
}

func processes(e *examination) error {
	s := e.sandbox()
	command := fmt.Sprintf("for ((i = 0; i < %d; i++)); do sleep 10 & done", 2*testPIDs)
	return cmp.Or(has(command, s.output(command, 2*time.Second), "limit of"), s.expect("/bin/bash -c 'echo recovered'", "recovered"))
}

func disk(e *examination) error {
	s := e.sandbox()
	for _, dir := range []string{"/workspace", "/tmp", "$HOME", "/dev/shm"} {
		command := fmt.Sprintf("head -c %d /dev/zero >%s/fill; rm %[2]s/fill", 2*testDisk, dir)
		if err := s.expect(command, "No space left"); err != nil {
			return err
		}
	}
	return s.expect("echo recovered | tee file", "recovered")
}

func cpu(e *examination) error {
	output := e.open(slowProfile).output("TIMEFORMAT=%P; SECONDS=0; time while ((SECONDS < 2)); do :; done", time.Minute)
	if share, err := strconv.ParseFloat(output, 64); err != nil || share > 100*testCPUs*1.5 {
		return fmt.Errorf("with a limit of %v%% of a core, a busy loop got %.200q", 100*testCPUs, output)
	}
	return nil
}

func freezer(e *examination) error {
	const pause = 500 * time.Millisecond
	s := e.sandbox()
	// The job is too busy to count as idle, but it runs out of time. It notes its longest gap in hundredths of a second.
	const job = `V=intact; (read -r last _ </proc/uptime; until [[ -e stop ]]; do read -r now _ </proc/uptime
		((gap = ${now/./} - ${last/./}, gap > most)) && most=$gap; last=$now; done
		read -r now _ </proc/uptime; ((gap = ${now/./} - ${last/./}, gap > most)) && most=$gap; echo $most >gap) & echo begun`
	if err := s.expect(job, "begun"); err != nil {
		return err
	}
	for deadline := time.Now().Add(time.Minute); s.session.Info().State != worker.Frozen; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) || e.ctx.Err() != nil {
			return errors.New("the sandbox was not frozen within a minute")
		}
	}
	time.Sleep(pause)
	return s.expect(fmt.Sprintf("touch stop; wait; (($(<gap) >= %d)) && echo paused and $V", pause.Milliseconds()/10-5), "paused and intact")
}
