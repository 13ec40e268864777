package store

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"github.com/envworker/envworker/internal/store/storetest"
)

const session = "sesn_1"

// A peer is one worker's view of the bucket. The "files" of its tests are a string.
type peer struct {
	*Store
	*storetest.Door
	t *testing.T
}

func configFor(t *testing.T, door *storetest.Door) Config {
	return Config{
		Endpoint: door.URL, TLS: door.TLS, Bucket: storetest.Bucket, Prefix: t.Name(),
		Keys: func() (string, string, error) { return storetest.AccessKey, storetest.SecretKey, nil },
	}
}

func newPeer(t *testing.T, server http.Handler) peer {
	door := storetest.NewDoor(t, server)
	s, err := New(t.Context(), configFor(t, door))
	must(t, err)
	s.silence = 40 * time.Millisecond
	return peer{s, door, t}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got %v, want an error with %q", err, want)
	}
}

func packing(files string) Pack {
	return func(_ context.Context, w io.Writer) error {
		_, err := io.WriteString(w, files)
		return err
	}
}

func (p peer) take(have string) Claim {
	p.t.Helper()
	claim, err := p.Take(p.t.Context(), session, have, "default")
	must(p.t, err)
	return claim
}

func (p peer) save(claim Claim, files string) error {
	return p.Save(p.t.Context(), session, claim.Copy, nil, false, packing(files))
}

func (p peer) load(archive Archive) (string, error) {
	var files strings.Builder
	err := p.Load(p.t.Context(), session, archive, func(_ context.Context, r io.Reader) error {
		_, err := io.Copy(&files, r)
		return err
	})
	return files.String(), err
}

func (p peer) wantMove(claim Claim, files string, abandoned bool) {
	p.t.Helper()
	got, err := p.load(claim.Archive)
	if err != nil || got != files || !claim.Moved || claim.Abandoned != abandoned {
		p.t.Fatalf("got %+v with %.40q, %v; want a move with %.40q, abandoned: %v", claim, got, err, files, abandoned)
	}
}

func (p peer) wantObjects(pattern string) {
	p.t.Helper()
	if got := strings.Join(p.Objects(p.t, p.key(session, "")), " "); !regexp.MustCompile("^" + pattern + "$").MatchString(got) {
		p.t.Fatalf("the bucket has %q, want %q", got, pattern)
	}
}

func (p peer) replace(name, content string) {
	_, err := p.Client.PutObject(p.t.Context(), p.bucket, p.key(session, name), strings.NewReader(content), int64(len(content)), minio.PutObjectOptions{})
	must(p.t, err)
}

var scenarios = map[string]func(t *testing.T, a, b peer){
	"hand-over": func(t *testing.T, a, b peer) {
		first, err := a.Take(t.Context(), session, "", "data")
		must(t, err)
		must(t, a.Save(t.Context(), session, first.Copy, nil, false, packing("one")))
		if again := a.take(first.Copy); first.Moved || again.Moved || again.Copy != first.Copy {
			t.Fatalf("with one worker, got %+v and %+v", first, again)
		}
		must(t, a.Save(t.Context(), session, first.Copy, []string{"call"}, false, nil))
		b.silence = time.Hour // there is no wait for a parked session
		second := b.take("")
		b.wantMove(second, "one", false)
		if second.Profile != "data" || fmt.Sprint(second.Calls) != "[call]" {
			t.Fatalf("got %+v", second)
		}
		must(t, b.save(second, "two"))
		third := a.take(first.Copy)
		a.wantMove(third, "two", false)
		wantError(t, a.save(first, "stale"), ErrTaken.Error())
		a.wantObjects(`2-\w+.tar.zst owner.json`)
	},
	"a vanished owner is remembered until the next save": func(t *testing.T, a, b peer) {
		first := a.take("")
		must(t, a.save(first, "one"))
		a.take(first.Copy)
		second := b.take("")
		b.wantMove(second, "one", true)
		must(t, b.Save(t.Context(), session, second.Copy, nil, false, nil))
		third := a.take(first.Copy)
		a.wantMove(third, "one", true)
		must(t, a.save(third, "two"))
		b.wantMove(b.take(second.Copy), "two", false)
	},
	"a slow save is waited for": func(t *testing.T, a, b peer) {
		first := a.take("")
		// Each of b's reads waits for a to renew or finish, so that a pause of the host does not pass for silence.
		var looks atomic.Int32
		b.Break(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if before, err := a.read(r.Context(), session); r.Method == http.MethodGet && before.Copy == first.Copy && before.Phase == open {
				for now := before; err == nil && now.etag == before.etag; time.Sleep(time.Millisecond) {
					now, err = a.read(r.Context(), session)
				}
				looks.Add(1)
			}
			server.ServeHTTP(w, r)
		})
		go func() {
			_ = a.Save(t.Context(), session, first.Copy, nil, false, func(ctx context.Context, w io.Writer) error {
				for looks.Load() < 20 && ctx.Err() == nil { // a renews four times in a silence, so this is several
					time.Sleep(time.Millisecond)
				}
				return packing("late")(ctx, w)
			})
		}()
		b.wantMove(b.take(""), "late", false)
	},
	"a save that is overtaken loses, and can be set aside": func(t *testing.T, a, b peer) {
		a.silence = time.Hour // it does not renew
		first := a.take("")
		var second Claim
		err := a.Save(t.Context(), session, first.Copy, nil, false, func(ctx context.Context, w io.Writer) (err error) {
			second, err = b.Take(ctx, session, "", "")
			return errors.Join(err, b.save(second, "new"), packing("stale")(ctx, w))
		})
		wantError(t, err, ErrTaken.Error())
		key, err := a.SetAside(t.Context(), session, first.Copy, packing("stale"))
		must(t, err)
		third := a.take(first.Copy)
		a.wantMove(third, "new", false)
		must(t, a.save(third, "newer"))
		a.wantObjects(`2-\w+.tar.zst owner.json unsaved-\w+.tar.zst`)
		if got, err := a.load(Archive{Name: key[strings.LastIndex(key, "/")+1:]}); got != "stale" {
			t.Fatalf("set aside %q, %v", got, err)
		}
	},
	"a failed save leaves the last archive": func(t *testing.T, a, b peer) {
		first := a.take("")
		must(t, a.save(first, "one"))
		for _, cause := range []error{io.ErrUnexpectedEOF, io.EOF} {
			wantError(t, a.Save(t.Context(), session, first.Copy, nil, false, func(ctx context.Context, w io.Writer) error {
				return errors.Join(packing("half")(ctx, w), cause)
			}), cause.Error())
		}
		a.Break(storetest.Refuse(extension))
		wantError(t, a.save(first, "two"), "AccessDenied")
		a.Break(nil)
		a.wantObjects(`1-\w+.tar.zst owner.json`)
		b.wantMove(b.take(""), "one", true)
	},
	"lost replies": func(t *testing.T, a, b peer) {
		var writes atomic.Int32
		a.Break(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if r.Method == http.MethodPut && writes.Add(1)%2 == 1 {
				server.ServeHTTP(httptest.NewRecorder(), r)
				panic(http.ErrAbortHandler)
			}
			server.ServeHTTP(w, r)
		})
		a.silence = time.Hour
		first := a.take("")
		if first.Moved || first.Abandoned {
			t.Fatalf("got %+v", first)
		}
		must(t, a.save(first, "one"))
		b.wantMove(b.take(""), "one", false)
	},
	"of workers that race, one can save": func(t *testing.T, a, b peer) {
		claims, errs := make([]Claim, 6), make([]error, 6)
		var all sync.WaitGroup
		for i := range claims {
			all.Go(func() { claims[i], errs[i] = []peer{a, b}[i%2].Take(t.Context(), session, "", "") })
		}
		all.Wait()
		must(t, errors.Join(errs...))
		fresh, saved := 0, 0
		for _, claim := range claims {
			if !claim.Moved {
				fresh++
			}
			if a.save(claim, "mine") == nil {
				saved++
			}
		}
		if fresh != 1 || saved != 1 {
			t.Fatalf("%d workers found the session new, and %d saved it", fresh, saved)
		}
	},
	"only the owner's retention deletes": func(t *testing.T, a, b peer) {
		first := a.take("")
		must(t, a.save(first, "one"))
		second := b.take("")
		must(t, a.Expire(t.Context(), session, first.Copy))
		b.wantMove(second, "one", false)
		b.Break(storetest.Refuse(extension))
		wantError(t, b.Expire(t.Context(), session, second.Copy), "AccessDenied")
		b.Break(nil)
		must(t, b.Expire(t.Context(), session, second.Copy))
		must(t, b.Expire(t.Context(), session, second.Copy))
		a.wantObjects("")
	},
	"a deleted session stays deleted": func(t *testing.T, a, b peer) {
		a.silence = time.Hour
		first := a.take("")
		must(t, a.save(first, "one"))
		wantError(t, a.Save(t.Context(), session, first.Copy, nil, false, func(ctx context.Context, _ io.Writer) error {
			return b.Delete(ctx, session)
		}), ErrGone.Error())
		_, err := a.SetAside(t.Context(), session, first.Copy, packing("two"))
		wantError(t, err, ErrGone.Error())
		a.wantObjects("")
	},
	"damage and other formats are refused": func(t *testing.T, a, b peer) {
		must(t, a.save(a.take(""), "some files"))
		archive := b.take("").Archive
		object, err := a.Client.GetObject(t.Context(), a.bucket, a.key(session, archive.Name), minio.GetObjectOptions{})
		must(t, err)
		data, err := io.ReadAll(object)
		must(t, err)
		a.replace(archive.Name, strings.Replace(string(data), "some", "same", 1))
		wantError(t, a.Load(t.Context(), session, archive, func(context.Context, io.Reader) error { return nil }), "CRC")
		_, err = a.load(Archive{Name: "absent"})
		wantError(t, err, ErrGone.Error())
		for record, want := range map[string]string{`{"version":2,"copy":[]}`: "upgrade", `{}`: "not an owner record", `<`: "invalid"} {
			a.replace(recordName, record)
			_, err = a.Take(t.Context(), session, "", "")
			wantError(t, err, want)
		}
		must(t, a.Delete(t.Context(), session))
		a.wantObjects("")
	},
	"start-up checks the bucket": func(t *testing.T, a, _ peer) {
		config := configFor(t, a.Door)
		for _, header := range []string{"If-Match", "If-None-Match"} {
			a.Break(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
				if r.Header.Get(header) == "" {
					server.ServeHTTP(w, r)
					return
				}
				reply := httptest.NewRecorder()
				if server.ServeHTTP(reply, r); reply.Code == http.StatusPreconditionFailed {
					return // as a server that ignores the header would
				}
				w.WriteHeader(reply.Code)
			})
			_, err := New(t.Context(), config)
			wantError(t, err, "ignores conditional writes")
		}
		a.Break(nil)
		if left := a.Objects(t, a.prefix); left != nil {
			t.Fatalf("the check left %q", left)
		}
		config.TLS = nil
		_, err := New(t.Context(), config)
		wantError(t, err, "certificate")
	},
	"a role's credentials": func(t *testing.T, a, _ peer) {
		config := configFor(t, a.Door)
		config.Keys = nil
		_, err := New(t.Context(), config)
		must(t, err)
	},
	// Workers take, change, save and vanish at random. Each must find the files of the last save that succeeded.
	"any order of events": func(t *testing.T, a, b peer) {
		random, claims := rand.New(rand.NewPCG(7, 3)), make([]Claim, 3)
		owner, saved, unsaved := 0, "first", false
		claims[0] = a.take("")
		must(t, a.save(claims[0], saved))
		for step := range 60 {
			switch i, files := random.IntN(len(claims)), fmt.Sprint(step); random.IntN(5) {
			case 0, 1:
				if claims[i] = b.take(claims[i].Copy); i != owner {
					b.wantMove(claims[i], saved, unsaved)
				}
				owner, unsaved = i, true
			case 2, 3:
				if err := a.save(claims[i], files); (err == nil) != (i == owner) {
					t.Fatalf("step %d: worker %d saved while %d was the owner: %v", step, i, owner, err)
				} else if err == nil {
					saved, unsaved = files, false
				}
			default:
				if i != owner {
					must(t, a.Expire(t.Context(), session, claims[i].Copy))
				}
			}
		}
		a.wantObjects(`\d+-\w+.tar.zst owner.json`)
	},
}

func runScenarios(t *testing.T) {
	// This is how ECS gives a task its role. With it set, the client asks no other address.
	role := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"AccessKeyId":%q,"SecretAccessKey":%q,"Expiration":"2100-01-01T00:00:00Z"}`, storetest.AccessKey, storetest.SecretKey)
	}))
	t.Cleanup(role.Close)
	t.Setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", role.URL)
	for _, other := range []string{"WEB_IDENTITY_TOKEN_FILE", "CONTAINER_CREDENTIALS_RELATIVE_URI", "CONTAINER_AUTHORIZATION_TOKEN_FILE", "CONTAINER_AUTHORIZATION_TOKEN"} {
		t.Setenv("AWS_"+other, "")
	}
	server := storetest.NewServer(t)
	for name, scenario := range scenarios {
		t.Run(strings.NewReplacer("'", "", ",", "").Replace(name), func(t *testing.T) {
			t.Parallel()
			scenario(t, newPeer(t, server), newPeer(t, server))
		})
	}
}
