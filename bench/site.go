//go:build linux

package main

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"image"
	"image/png"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"github.com/envworker/envworker/e2e/rig"
)

// site is what sandboxes and tools talk to: a web server with and without TLS, and a server that greets and hangs up.
// Each path ends in a size.
type site struct {
	plain, secure *httptest.Server
	greeter       net.Listener
}

func (b *bench) startSite() *site {
	mux := http.NewServeMux()
	for name, write := range map[string]func(http.ResponseWriter, int){"bytes": writeBytes, "page": writePage, "image": writeImage} {
		mux.HandleFunc("/"+name+"/{size}", func(w http.ResponseWriter, r *http.Request) {
			size, _ := strconv.Atoi(r.PathValue("size"))
			write(w, size)
		})
	}
	mux.HandleFunc("/search", writeHits)
	mux.Handle("/mcp", server.NewStreamableHTTPServer(mcpServer()))
	s := &site{httptest.NewServer(mux), httptest.NewTLSServer(mux), must(net.Listen("tcp4", "127.0.0.1:0"))}
	go func() {
		for {
			conn, err := s.greeter.Accept()
			if err != nil {
				return
			}
			_, _ = io.WriteString(conn, "hello\n")
			conn.Close()
		}
	}()
	b.Cleanup(func() {
		_, _, _ = s.plain.Config.Close(), s.secure.Config.Close(), s.greeter.Close()
	})
	return s
}

// caFile returns the path of the authority that a server's clients must trust.
func (b *bench) caFile(server *httptest.Server) string {
	path := filepath.Join(rig.TempDir(b), "ca.pem")
	rig.Check(b, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600))
	return path
}

func port(listener net.Listener) string { return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port) }

// noise does not compress, and is the same in every run.
func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func prose(size int) string {
	const line = "The quick brown fox jumps over the lazy dog, and back again.\n"
	return strings.Repeat(line, size/len(line)+1)[:size]
}

var block = noise(1 << 20)

func writeBytes(w http.ResponseWriter, size int) {
	w.Header().Set("Content-Length", strconv.Itoa(size))
	for ; size > 0; size -= len(block) {
		if _, err := w.Write(block[:min(size, len(block))]); err != nil {
			return
		}
	}
}

func writePage(w http.ResponseWriter, size int) {
	section := `<h2>Section</h2><p>` + prose(400) + `<a href="/next">next</a></p><ul><li>one</li><li><b>two</b></li></ul>`
	fmt.Fprint(w, "<!doctype html><title>Page</title><main>", strings.Repeat(section, size/len(section)+1), "</main>")
}

func writeImage(w http.ResponseWriter, pixels int) {
	side := int(math.Sqrt(float64(pixels)))
	picture := image.NewGray(image.Rect(0, 0, side, side))
	for i := range picture.Pix {
		picture.Pix[i] = byte(i/side) + block[i%len(block)]%4
	}
	_ = png.Encode(w, picture)
}

// writeHits answers as SearXNG does, with as many results as the query says.
func writeHits(w http.ResponseWriter, r *http.Request) {
	count, _ := strconv.Atoi(r.FormValue("q"))
	_, port, _ := net.SplitHostPort(r.Host) // a hit must be somewhere that the policy allows
	var hits []map[string]string
	for i := range count {
		hits = append(hits, map[string]string{"url": fmt.Sprintf("http://site.example.com:%s/hit/%d", port, i), "title": "Hit", "content": prose(300)})
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(map[string][]map[string]string{"results": hits})
}

// mcpServer has one tool, which returns as many bytes of text as it is asked for.
func mcpServer() *server.MCPServer {
	s := server.NewMCPServer("bench", "1")
	s.AddTool(mcp.NewTool("text", mcp.WithDescription("Returns text."), mcp.WithNumber("size")),
		func(_ context.Context, call mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			return mcp.NewToolResultText(prose(call.GetInt("size", 0))), nil
		})
	return s
}
