// Command official is the benchmark's peer: the worker in Anthropic's Go SDK, with its defaults and no sandbox. It is a
// program of its own so that its memory holds nothing else.
package main

import (
	"context"
	"log"
	"os"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/lib/environments"
)

func main() {
	options := environments.EnvironmentWorkerOptions{
		EnvironmentID: os.Getenv("ANTHROPIC_ENVIRONMENT_ID"), EnvironmentKey: os.Getenv("ANTHROPIC_ENVIRONMENT_KEY"),
	}
	log.Fatal(environments.NewEnvironmentWorker(anthropic.NewClient(), options).Run(context.Background()))
}
