package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

const (
	// DaemonName is what the embedded containerd is called in a process list.
	DaemonName = "envworker-containerd"

	daemonStartTimeout = 2 * time.Minute // it first reconnects to every shim
	daemonRestartPause = 200 * time.Millisecond
)

// daemon keeps the embedded containerd running, as a child process. Being one, it has an environment without the
// worker's credentials to pass on to shims, and a crash of either leaves the other's state whole.
type daemon struct {
	address string
	stop    func() // returns once the process has gone
}

func startDaemon(ctx context.Context, dir *stateDir, log *slog.Logger) (*daemon, error) {
	address := dir.daemonSocket()
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	done := make(chan struct{})
	d := &daemon{address: address, stop: func() { end(); <-done }}
	starting, fail := context.WithCancelCause(ctx)
	defer fail(nil)

	_ = os.Remove(address) // from the last run, if any
	go func() {
		defer close(done)
		for life.Err() == nil {
			err := runDaemon(life, dir, log)
			if life.Err() == nil {
				fail(err)
				log.Warn("containerd ended; starting it again", "error", err)
				time.Sleep(daemonRestartPause)
			}
		}
	}()
	waiting, cancel := context.WithTimeout(starting, daemonStartTimeout)
	defer cancel()
	if err := await(waiting, func() bool { _, err := os.Stat(address); return err == nil }); err != nil {
		d.stop()
		return nil, fmt.Errorf("start the embedded containerd (--verbose shows its log): %w", err)
	}
	return d, nil
}

func runDaemon(ctx context.Context, dir *stateDir, log *slog.Logger) error {
	output := &daemonLog{log: log}
	cmd := exec.CommandContext(ctx, "/proc/self/exe", dir.root, dir.run)
	cmd.Args[0], cmd.Dir, cmd.Stderr = DaemonName, "/", output
	cmd.Env = []string{"PATH=" + os.Getenv("PATH")}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // Ctrl-C is for the worker
	lifeline, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	cmd.Cancel, cmd.WaitDelay = lifeline.Close, 5*time.Second
	return errors.Join(cmd.Run(), errors.New(output.last))
}

// daemonLog passes on what containerd and its shims say. It is detail: their failures also come back as errors.
type daemonLog struct {
	log  *slog.Logger
	last string
}

func (l *daemonLog) Write(p []byte) (int, error) {
	l.last = strings.TrimSpace(string(p))
	l.log.Debug("containerd", "output", l.last)
	return len(p), nil
}

// RunDaemonIfAsked becomes the embedded containerd, and never returns, in a process that a Runtime started for that.
func RunDaemonIfAsked() {
	if len(os.Args) != 3 || os.Args[0] != DaemonName {
		return
	}
	_ = os.WriteFile("/proc/self/comm", []byte(DaemonName), 0) // only for ps
	unix.Umask(0o022)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // ends when the worker does, however that happens
		os.Exit(0)
	}()
	if err := serveContainerd(&stateDir{root: os.Args[1], run: os.Args[2]}); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	select {}
}

// connect returns a client whose calls wait for a daemon that is restarting.
func connect(ctx context.Context, address, namespace string) (*containerd.Client, error) {
	retry := backoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 1.5, Jitter: 0.2, MaxDelay: time.Second}
	client, err := containerd.New(address, containerd.WithDefaultNamespace(namespace), containerd.WithExtraDialOpts([]grpc.DialOption{
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: retry, MinConnectTimeout: 10 * time.Second}),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)),
	}))
	if err != nil {
		return nil, fmt.Errorf("connect to containerd at %s: %w", address, err)
	}
	ctx, cancel := context.WithTimeout(ctx, daemonStartTimeout)
	defer cancel()
	if _, err := client.Version(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("containerd at %s does not answer: %w", address, err), client.Close())
	}
	return client, nil
}

// checkShared makes sure that an existing daemon sees the worker's processes and run directory, since it is handed
// paths there and hands back process IDs.
func checkShared(address, runDir string) error {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: address})
	if err != nil {
		return fmt.Errorf("containerd.address: %w: start that daemon, or remove the key to use the embedded one", err)
	}
	defer conn.Close()
	file, err := conn.File()
	if err != nil {
		return err
	}
	defer file.Close()
	peer, err := unix.GetsockoptUcred(int(file.Fd()), unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return err
	}
	ours, _ := os.Stat(runDir)
	theirs, _ := os.Stat(filepath.Join("/proc", strconv.Itoa(int(peer.Pid)), "root", runDir))
	if !os.SameFile(ours, theirs) {
		return fmt.Errorf("containerd at %s does not see this worker's files: share its PID namespace, %s (with rshared propagation), "+
			"state_dir and containerd's root directory, all at the same paths; or remove containerd.address to use the embedded daemon", address, runRoot)
	}
	return nil
}
