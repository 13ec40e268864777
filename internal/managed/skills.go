package managed

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/anthropics/anthropic-sdk-go/v2/tools/agenttoolset"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"

	"github.com/envworker/envworker/internal/archive"
	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/tools"
)

const (
	skillsDir       = tools.Workspace + "/skills"
	downloadTimeout = 10 * time.Minute
	// parallelRequests bounds the requests that one session makes at once for skills or memory.
	parallelRequests = 8
)

var errBadSkill = errors.New("its archive cannot be unpacked; the worker's log has the reason")

// skillCache keeps skills as tar files on the host, where no sandbox can reach them. A version's ID pins its content.
type skillCache struct {
	client    *client
	dir       string
	downloads singleflight.Group
}

// skill is one version of a skill. All in its file is under the directory name.
type skill struct{ version, file, name string }

// get finds out which version a reference means now, and downloads it unless it is in the cache.
func (c *skillCache) get(ctx context.Context, reference skillReference) (skill, error) {
	version, err := retry(ctx, func(ctx context.Context) (*anthropic.BetaSkillVersion, error) {
		return c.client.Beta.Skills.Versions.Get(ctx, reference.Version, anthropic.BetaSkillVersionGetParams{SkillID: reference.ID})
	})
	if err != nil {
		return skill{}, err
	}
	file := filepath.Join(c.dir, archive.Digest([]byte(reference.ID+"/"+version.ID))+".v1.tar")
	for {
		// Another session's download may be cut short by that session's end, which is no failure of ours.
		_, err, _ = c.downloads.Do(file, func() (any, error) {
			if os.Chtimes(file, time.Time{}, time.Now()) == nil {
				return nil, nil
			}
			return nil, c.download(ctx, reference.ID, version.ID, file)
		})
		if !errors.Is(err, context.Canceled) || ctx.Err() != nil {
			break
		}
	}
	if err != nil {
		return skill{}, err
	}
	cached, err := os.Open(file)
	if err != nil {
		return skill{}, err
	}
	defer cached.Close()
	top, err := tar.NewReader(cached).Next()
	if err != nil {
		return skill{}, errors.Join(errors.New("its cached copy is damaged"), os.Remove(file))
	}
	return skill{version: version.ID, file: file, name: path.Clean(top.Name)}, nil
}

// download has the SDK fetch and unpack a version, since it guards against hostile archives and names.
func (c *skillCache) download(ctx context.Context, id, version, file string) error {
	ctx, cancel := context.WithTimeout(ctx, downloadTimeout)
	defer cancel()
	stage, err := os.MkdirTemp(c.dir, "download-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(stage)

	// The SDK only logs a failure, so the reason is taken from its last request.
	failure := errBadSkill
	watch := option.WithMiddleware(func(r *http.Request, next option.MiddlewareNext) (*http.Response, error) {
		response, err := next(r)
		if failure = errBadSkill; err != nil {
			failure = err
		} else if response.StatusCode >= http.StatusBadRequest {
			failure = fmt.Errorf("the service answered %s", response.Status)
		}
		return response, err
	})
	var session anthropic.BetaManagedAgentsSession
	session.Agent.Skills = []anthropic.BetaManagedAgentsSessionAgentSkillUnion{{SkillID: id, Version: version}}
	into := agenttoolset.AgentToolContext{Workdir: stage}
	if err := into.SetupSkillsFromSession(ctx, c.client.Client, &session, watch, option.WithMaxRetries(3)); err != nil {
		return err
	}
	unpacked := filepath.Join(stage, "skills")
	entries, _ := os.ReadDir(unpacked)
	if len(entries) != 1 {
		return cmp.Or(ctx.Err(), failure)
	}
	packed, err := os.Create(filepath.Join(stage, "packed"))
	if err != nil {
		return err
	}
	if err := errors.Join(archive.Pack(ctx, packed, unpacked, entries[0].Name()), packed.Sync(), packed.Close()); err != nil {
		return err
	}
	return os.Rename(packed.Name(), file)
}

// installSkills brings the sandbox's skills to the session's versions, and returns what went wrong. A failure that
// may pass is tried again before the next call.
func (w *workspace) installSkills(ctx context.Context) (problems []string) {
	references := w.missing
	w.missing = nil
	skills, errs := make([]skill, len(references)), make([]error, len(references))
	var fetching errgroup.Group
	fetching.SetLimit(parallelRequests)
	for i, reference := range references {
		fetching.Go(func() error {
			skills[i], errs[i] = w.item.skills.get(ctx, reference)
			return nil
		})
	}
	_ = fetching.Wait() // each error is in errs

	for i, reference := range references {
		s, err := skills[i], errs[i]
		if err == nil && w.named[s.name] {
			problems = append(problems, fmt.Sprintf("The skill %s is not installed: another skill has its name, %q.", reference.ID, s.name))
			continue
		}
		if err == nil {
			err = w.install(ctx, s)
		}
		if err == nil {
			w.named[s.name] = true
			continue
		}
		problems = append(problems, fmt.Sprintf("The skill %s could not be installed in %s: %s", reference.ID, skillsDir, reason(err)))
		if !isRefusal(err) {
			w.missing = append(w.missing, reference)
		}
	}
	slices.Sort(problems)
	return problems
}

func (w *workspace) install(ctx context.Context, s skill) error {
	if w.record.Skills[s.name] == s.version {
		return nil
	}
	cached, err := os.Open(s.file)
	if err != nil {
		return err
	}
	defer cached.Close()
	err = w.session.Guest(ctx, func(guest *guestwire.Client) error {
		if err := guest.Remove(ctx, path.Join(skillsDir, s.name)); err != nil {
			return err
		}
		return guest.Unpack(ctx, cached, skillsDir)
	})
	if w.record.Skills == nil {
		w.record.Skills = map[string]string{}
	}
	w.record.Skills[s.name] = s.version
	if err != nil {
		delete(w.record.Skills, s.name)
	}
	w.save()
	return err
}
