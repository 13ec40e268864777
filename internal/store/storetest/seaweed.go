//go:build deploy

package storetest

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
)

// NewServer starts SeaweedFS on loopback, with one bucket, for the length of the test.
func NewServer(t testing.TB) http.Handler {
	t.Helper()
	dir := t.TempDir()
	identities := fmt.Sprintf(`{"identities":[{"name":"test","credentials":[{"accessKey":%q,"secretKey":%q}],"actions":["Admin"]}]}`,
		AccessKey, SecretKey)
	if err := os.WriteFile(filepath.Join(dir, "s3.json"), []byte(identities), 0o600); err != nil {
		t.Fatal(err)
	}
	weed := exec.Command("weed", "-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false",
		"-master.raftHashicorp", "-filer.localSocket=filer.sock",
		"-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock")
	var s3 string
	var held []net.Listener
	for flag := range strings.FieldsSeq("master.port.grpc master.port volume.port.grpc volume.port filer.port.grpc filer.port s3.port.grpc s3.port") {
		free, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		held, s3 = append(held, free), free.Addr().String()
		port := free.Addr().(*net.TCPAddr).Port
		weed.Args = append(weed.Args, fmt.Sprintf("-%s=%d", flag, port))
		if part, isRPC := strings.CutSuffix(flag, ".port.grpc"); isRPC { // no flag moves these sockets
			t.Cleanup(func() { _ = os.Remove(fmt.Sprintf("/tmp/seaweedfs-%s-grpc-%d.sock", part, port)) })
		}
	}
	for _, free := range held {
		free.Close()
	}
	var output strings.Builder
	weed.Dir, weed.Stdout, weed.Stderr = dir, &output, &output
	weed.Env, weed.SysProcAttr = []string{"HOME=" + dir, "TMPDIR=" + dir}, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := weed.Start(); err != nil {
		t.Fatalf("%v: install SeaweedFS (conda-forge has it)", err)
	}
	t.Cleanup(func() {
		if _, _ = weed.Process.Kill(), weed.Wait(); t.Failed() {
			t.Logf("SeaweedFS said last:\n%s", output.String()[max(output.Len()-8000, 0):])
		}
	})

	server := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: s3})
	server.ErrorLog = log.New(io.Discard, "", 0)
	client := NewDoor(t, server).Client
	// It takes one write early, and then holds up the next for a quarter of a minute while it makes volumes.
	for start, written := time.Now(), 0; ; time.Sleep(200 * time.Millisecond) {
		_ = client.MakeBucket(t.Context(), Bucket, minio.MakeBucketOptions{}) // the write shows whether it is there
		_, err := client.PutObject(t.Context(), Bucket, "ready", strings.NewReader("ready"), 5, minio.PutObjectOptions{})
		if err == nil {
			if written++; written == 4 {
				return server
			}
		}
		if time.Since(start) > 2*time.Minute {
			t.Fatalf("SeaweedFS did not start: %v", err)
		}
	}
}
