package mcpbridge

import (
	"fmt"
	"testing"
)

// BenchmarkCall includes the test's server, but for stdio.
func BenchmarkCall(b *testing.B) {
	const line = `a line of a log, with \"quotes\" in it, of fifty.\n`
	for _, transport := range []string{"stdio", "http", "sse"} {
		for _, size := range []int{1000, 100_000, 1_000_000} {
			b.Run(fmt.Sprint(transport, "/", size), func(b *testing.B) {
				h := start(b, transports[transport](b))
				input := fmt.Sprintf(`{"text":"%s","n":%d}`, line, size/50)
				b.SetBytes(int64(size))
				b.ReportAllocs()
				for b.Loop() {
					h.gives("s_big", input)
				}
			})
		}
	}
}
