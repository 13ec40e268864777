package fs

import (
	"path/filepath"
	"syscall"
	"testing"
	"time"
)

// measure reports processor time beside the elapsed time, since it varies less on a busy machine.
func measure(b *testing.B, ts Tools, name string, in input) {
	used := func() time.Duration {
		var usage syscall.Rusage
		must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	ts.ok(b, name, in)
	before := used()
	for b.Loop() {
		ts.ok(b, name, in)
	}
	b.ReportMetric((used()-before).Seconds()*1000/float64(b.N), "cpu-ms/op")
}

func goSource(b *testing.B) Tools {
	ts := newTools(b)
	ts.Dir = filepath.Join(ts.sh(b, "go env GOROOT"), "src")
	return ts
}

func BenchmarkRead(b *testing.B) {
	ts := newTools(b)
	ts.sh(b, "seq 3000000 > big")
	measure(b, ts, "read", input{"file_path": "big", "view_range": []int{2900000, 2900009}})
}

func BenchmarkGlob(b *testing.B) {
	for _, pattern := range []string{"**/*.go", "**/*_test.go", "**/*.{s,h,md}"} {
		b.Run(pattern, func(b *testing.B) { measure(b, goSource(b), "glob", input{"pattern": pattern}) })
	}
}

func BenchmarkGrep(b *testing.B) {
	for _, pattern := range []string{
		`ErrUnexpectedEOF`, `func \w+Context\(`, `(?i)deadline exceeded`, `TODO|FIXME|XXX`, `(?i)timeout|deadline|cancel`,
		`\b[A-Z]{12,}\d\b`, `\d{4}-\d{2}-\d{2}`, `世界|(?i)привет`, `errors`,
	} {
		b.Run(pattern, func(b *testing.B) { measure(b, goSource(b), "grep", input{"pattern": pattern}) })
	}
}
