package worker

import (
	"github.com/envworker/envworker/internal/mask"
	"github.com/envworker/envworker/tools"
)

func (w *Worker) masker() *mask.Masker { return w.settings.Load().masker }

// mask also hides what the MCP bridge has learnt since the config was read.
func (w *Worker) mask(text string) string { return w.bridge.Mask(w.masker().String(text)) }

// masked hides secrets in a result from outside the sandbox. It must come before the result is spilled.
func (w *Worker) masked(result tools.Result) tools.Result {
	for i, block := range result.Content {
		if block.Source == nil {
			result.Content[i].Text = w.mask(block.Text)
		} else if data := string(block.Source.Data); w.mask(data) != data { // masking would break the file
			result.Content[i] = tools.TextBlock("[An image or document is left out here, because it holds one of the worker's secrets]")
		}
	}
	return result
}
