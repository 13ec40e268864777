//go:build linux

package main

import (
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"
)

// pullProgress shows image pulls as bars on a terminal, and otherwise as a log line now and then.
func pullProgress() func(image string, arrived, total int64, done bool) {
	var mu sync.Mutex
	if !term.IsTerminal(int(os.Stderr.Fd())) {
		var logged time.Time
		return func(image string, arrived, total int64, done bool) {
			mu.Lock()
			defer mu.Unlock()
			if done || time.Since(logged) > 5*time.Second {
				logged = time.Now()
				slog.Info("pull progress", "image", image, "arrived", humanize.IBytes(uint64(arrived)), "total", humanize.IBytes(uint64(total)))
			}
		}
	}
	var screen *mpb.Progress
	bars := map[string]*mpb.Bar{}
	return func(image string, arrived, total int64, done bool) {
		mu.Lock()
		defer mu.Unlock()
		if len(bars) == 0 {
			screen = mpb.New(mpb.WithOutput(os.Stderr), mpb.WithWidth(40))
		}
		if bars[image] == nil {
			bars[image] = screen.AddBar(0, mpb.PrependDecorators(decor.Name(image+" ")),
				mpb.AppendDecorators(decor.CountersKibiByte("% .1f / % .1f")))
		}
		bars[image].SetTotal(total, false)
		bars[image].SetCurrent(arrived)
		if done {
			bars[image].SetTotal(-1, true)
			if delete(bars, image); len(bars) == 0 {
				screen.Wait()
			}
		}
	}
}
