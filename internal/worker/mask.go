package worker

import (
	"github.com/envworker/envworker/internal/mask"
	"github.com/envworker/envworker/tools"
)

func (w *Worker) masker() *mask.Masker { return w.settings.Load().masker }

// masked hides secrets in a result from outside the sandbox. It must come before the result is spilled.
func (w *Worker) masked(result tools.Result) tools.Result {
	masker := w.masker()
	for i, block := range result.Content {
		if block.Source == nil {
			result.Content[i].Text = masker.String(block.Text)
		} else if data := string(block.Source.Data); masker.String(data) != data { // masking would break the file
			result.Content[i] = tools.TextBlock("[An image or document is left out here, because it holds one of the worker's secrets]")
		}
	}
	return result
}
