package e2e

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/ed25519"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/fstest"

	"golang.org/x/crypto/ssh"

	"github.com/envworker/envworker/e2e/rig"
)

// The servers that sandboxes reach in the network tests. All are on loopback, and know nothing of the worker.

const (
	networkGitToken       = "git-token-5f1c0e9a7b3d"
	networkMirrorPassword = "mirror p@ss/8c41d7e2" // needs escaping wherever it is put
	networkProxyPassword  = "proxy-password-27b9"
)

func networkMust[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func networkPort(listener net.Listener) string {
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
}

func networkRun(t *testing.T, command *exec.Cmd) {
	t.Helper()
	if out, err := command.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", command, err, out)
	}
}

// networkServe calls handle for each connection to the port that it returns.
func networkServe(t *testing.T, handle func(*net.TCPConn)) string {
	listener := networkMust(net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))(t)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.AcceptTCP()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
	return networkPort(listener)
}

// networkSites serves several hosts under example.com, which is what httptest's own authority signs for.
func networkSites(t *testing.T) http.Handler {
	login := func(password string, next http.Handler) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			if _, got, _ := r.BasicAuth(); got != password {
				w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
				http.Error(w, "wrong password", http.StatusUnauthorized)
				return
			}
			next.ServeHTTP(w, r)
		}
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/{$}", func(w http.ResponseWriter, r *http.Request) {
		host, _, _ := strings.Cut(r.Host, ":")
		fmt.Fprintln(w, "this is", host)
	})
	mux.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
		got := r.Header.Get("Authorization")
		w.Header().Set("Echo", got)
		fmt.Fprintf(w, "genuine=%v %s %s\n", got == "Bearer "+networkGitToken, got, base64.StdEncoding.EncodeToString([]byte(got)))
	})
	mux.Handle("git.example.com/app/", login(networkGitToken, networkGit(t)))
	mux.Handle("mirror.example.com/packages/", login(networkMirrorPassword, http.StripPrefix("/packages", networkMirror(t))))
	return mux
}

// networkGit serves the repository /app with git's own server.
func networkGit(t *testing.T) http.Handler {
	root := t.TempDir()
	networkRun(t, exec.Command("sh", "-ec", `git init -q -b main "$1/app"; cd "$1/app"; echo cloned >README; git add README
		git -c user.name=test -c user.email=test@example.com commit -qm first; git config http.receivepack true`, "sh", root))
	backend := &cgi.Handler{Path: networkMust(exec.LookPath("git"))(t), Args: []string{"http-backend"},
		Env: []string{"GIT_PROJECT_ROOT=" + root, "GIT_HTTP_EXPORT_ALL=1"}}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // CGI takes no chunked request, which is how git sends a large push
		r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
		backend.ServeHTTP(w, r)
	})
}

// networkMirror serves one Python package and one npm package, each with a command.
func networkMirror(t *testing.T) http.Handler {
	file := func(text string) *fstest.MapFile { return &fstest.MapFile{Data: []byte(text), Mode: 0o755} }
	var wheel, tarball bytes.Buffer
	zipped, gzipped := zip.NewWriter(&wheel), gzip.NewWriter(&tarball)
	tarred := tar.NewWriter(gzipped)
	const manifest = `"name": "greet", "version": "1.0.0", "bin": {"greet-npm": "greet.js"}`
	err := cmp.Or(zipped.AddFS(fstest.MapFS{
		"greet.py":                             file("def main(): print('installed by pip')\n"),
		"greet-1.0.dist-info/METADATA":         file("Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n"),
		"greet-1.0.dist-info/WHEEL":            file("Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
		"greet-1.0.dist-info/entry_points.txt": file("[console_scripts]\ngreet-pip = greet:main\n"),
		"greet-1.0.dist-info/RECORD":           file(""),
	}), zipped.Close(), tarred.AddFS(fstest.MapFS{
		"package/package.json": file("{" + manifest + "}"),
		"package/greet.js":     file("#!/usr/bin/env node\nconsole.log('installed by npm')\n"),
	}), tarred.Close(), gzipped.Close())
	if err != nil {
		t.Fatal(err)
	}
	mux := http.NewServeMux()
	mux.Handle("/", http.FileServerFS(fstest.MapFS{ // its listing of a directory is an index that pip can read
		"pypi/greet/greet-1.0-py3-none-any.whl": file(wheel.String()),
		"npm/greet.tgz":                         file(tarball.String()),
	}))
	mux.HandleFunc("/npm/greet", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `{"name": "greet", "dist-tags": {"latest": "1.0.0"},
			"versions": {"1.0.0": {%s, "dist": {"tarball": "https://%s/packages/npm/greet.tgz"}}}}`, manifest, r.Host)
	})
	return mux
}

// networkSSH serves SSH to anyone, and answers a command with what it was.
func networkSSH(t *testing.T) string {
	config := &ssh.ServerConfig{NoClientAuth: true}
	config.AddHostKey(networkMust(ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))))(t))
	return networkServe(t, func(conn *net.TCPConn) {
		_, channels, requests, err := ssh.NewServerConn(conn, config)
		if err != nil {
			return
		}
		go ssh.DiscardRequests(requests)
		for opening := range channels {
			channel, requests, err := opening.Accept()
			if err != nil {
				return
			}
			for request := range requests {
				_ = request.Reply(true, nil)
				if request.Type == "exec" {
					fmt.Fprintf(channel, "ssh ran %s\n", request.Payload[4:])
					_, _ = channel.SendRequest("exit-status", false, make([]byte, 4))
					channel.Close()
				}
			}
		}
	})
}

// networkPostgres starts PostgreSQL, which may not be ready yet when it returns.
func networkPostgres(t *testing.T) string {
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin")
	if len(found) == 0 {
		t.Fatal("PostgreSQL is not installed: run scripts/packages.sh test")
	}
	const nobody = 65534 // it refuses to run as root
	dir := networkMust(os.MkdirTemp("", "postgres"))(t)
	t.Cleanup(func() { os.RemoveAll(dir) })
	if err := os.Chown(dir, nobody, nobody); err != nil {
		t.Fatal(err)
	}
	command := func(name string, args ...string) *exec.Cmd {
		command := exec.Command(filepath.Join(found[0], name), append(args, "-D", dir)...)
		command.Dir, command.SysProcAttr = dir, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		return command
	}
	networkRun(t, command("initdb", "--no-sync", "--no-locale", "--auth=trust", "--username=agent"))
	_, port, _ := net.SplitHostPort(rig.FreeAddress(t))
	server := command("postgres", "-F", "-h", "127.0.0.1", "-p", port, "-k", "")
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = server.Process.Signal(syscall.SIGQUIT)
		_ = server.Wait()
	})
	return port
}

// networkProxy is an upstream proxy with a password. Wherever a CONNECT is for, it leads to one server.
type networkProxy struct {
	*httptest.Server

	mu    sync.Mutex
	asked []string
}

func newNetworkProxy(t *testing.T, server net.Addr) *networkProxy {
	p := new(networkProxy)
	p.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		login := "Basic " + base64.StdEncoding.EncodeToString([]byte("agents:"+networkProxyPassword))
		if r.Method != http.MethodConnect || r.Header.Get("Proxy-Authorization") != login {
			w.WriteHeader(http.StatusProxyAuthRequired)
			return
		}
		p.mu.Lock()
		p.asked = append(p.asked, r.Host)
		p.mu.Unlock()
		upstream, err := net.Dial("tcp", server.String())
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		defer upstream.Close()
		client, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer client.Close()
		fmt.Fprint(client, "HTTP/1.1 200 OK\r\n\r\n")
		go io.Copy(client, upstream) //nolint:errcheck // the client sees any failure
		_, _ = io.Copy(upstream, client)
	}))
	t.Cleanup(p.Close)
	return p
}

func (p *networkProxy) targets() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.asked)
}
