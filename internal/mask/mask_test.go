package mask_test

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"html"
	"io"
	"math/rand/v2"
	"net/url"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/envworker/envworker/internal/mask"
)

func TestString(t *testing.T) {
	const secret = `Tok/en+9 <"x">&=?`
	quoted, _ := json.Marshal(secret)
	m := mask.New([]string{secret, "", "abc", "abcdef", "defghi"})
	for text, want := range map[string]string{
		"a " + secret + " b":                              "a [secret] b",
		secret + secret:                                   "[secret][secret]",
		string(quoted):                                    `"[secret]"`,
		`Tok\/en+9 <\"x\">&=?`:                            "[secret]",
		"?q=" + url.QueryEscape(secret):                   "?q=[secret]",
		"/" + url.PathEscape(secret):                      "/[secret]",
		html.EscapeString(secret):                         "[secret]",
		hex.EncodeToString([]byte(secret)):                "[secret]",
		strings.ToLower(secret):                           "[secret]",
		base64.StdEncoding.EncodeToString([]byte(secret)): "[secret]",
		"abcdefghi!":                                      "[secret]!",
		"abc is too short to be one":                      "abc is too short to be one",
	} {
		if got := m.String(text); got != want {
			t.Errorf("String(%q) = %q, want %q", text, got, want)
		}
	}
}

func TestOtherLibrariesEscapes(t *testing.T) {
	const key, password = "wJal/rXUt+nFEM==", `pa'ss"(wo&rd)!* <1>`
	m := mask.New([]string{key, password})
	for encoder, texts := range map[string][]string{
		"Gson":                 {`wJal/rXUt+nFEM\u003d\u003d`, `pa\u0027ss\"(wo\u0026rd)!* \u003c1\u003e`},
		"System.Text.Json":     {`wJal/rXUt\u002BnFEM==`, `pa\u0027ss\u0022(wo\u0026rd)!* \u003C1\u003E`},
		"encodeURIComponent":   {`pa'ss%22(wo%26rd)!*%20%3C1%3E`},
		"HttpUtility":          {`wJal%2frXUt%2bnFEM%3d%3d`, `pa%27ss%22(wo%26rd)!*+%3c1%3e`},
		"URLEncoder":           {`pa%27ss%22%28wo%26rd%29%21*+%3C1%3E`},
		"html/template":        {`wJal/rXUt&#43;nFEM==`},
		"Python's html.escape": {`pa&#x27;ss&quot;(wo&amp;rd)!* &lt;1&gt;`},
		"htmlspecialchars":     {`pa&#039;ss&quot;(wo&amp;rd)!* &lt;1&gt;`},
		"ERB":                  {`pa&#39;ss&quot;(wo&amp;rd)!* &lt;1&gt;`},
		"Handlebars":           {`wJal/rXUt+nFEM&#x3D;&#x3D;`},
		"Mustache":             {`wJal&#x2F;rXUt+nFEM&#x3D;&#x3D;`},
	} {
		for _, text := range texts {
			if got := m.String(text); got != mask.Hidden {
				t.Errorf("%s: got %s", encoder, got)
			}
		}
	}
	// The base64 of this one has a plus sign.
	if got := mask.New([]string{"ab~cdefghijk"}).String(`YWJ\u002BY2RlZmdoaWpr`); got != mask.Hidden {
		t.Errorf("base64 in JSON: got %s", got)
	}
}

func TestATokenIsMaskedWithoutItsScheme(t *testing.T) {
	got := mask.New([]string{"Bearer tok-Zx81kQm3", "open sesame"}).String("Bearer tok-Zx81kQm3, tok-Zx81kQm3, sesame")
	if got != "[secret], [secret], sesame" {
		t.Errorf("got %s", got)
	}
}

func TestNilMaskerChangesNothing(t *testing.T) {
	var m *mask.Masker
	if got := m.String("text") + stream(m, "more", []int{2}); got != "textmore" {
		t.Errorf("got %q", got)
	}
}

func TestBase64AtAnyOffset(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		secret := rapid.StringMatching(`[!-~]{8,40}`).Draw(t, "secret")
		login := rapid.StringMatching(`[a-z]{0,9}`).Draw(t, "before") + secret + rapid.StringMatching(`[a-z]{0,9}`).Draw(t, "after")
		encoded := rapid.SampledFrom([]*base64.Encoding{base64.StdEncoding, base64.RawURLEncoding}).Draw(t, "encoding").EncodeToString([]byte(login))
		left := strings.ReplaceAll(mask.New([]string{secret}).String(encoded), mask.Hidden, "")
		if hidden := len(encoded) - len(left); hidden < len(secret)*8/6-1 {
			t.Fatalf("only %d characters of %s are hidden", hidden, encoded)
		}
	})
}

// stream writes text in pieces of the given sizes, and then the rest.
func stream(m *mask.Masker, text string, sizes []int) string {
	var out strings.Builder
	w := m.Writer(&out)
	for _, size := range append(sizes, len(text)) {
		size = min(size, len(text))
		_, _ = io.WriteString(w, text[:size])
		text = text[size:]
	}
	w.Close()
	return out.String()
}

func TestStreamIsMaskedHoweverItIsCut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// Few letters, so that secrets overlap each other and themselves. No other form of them has only these.
		secrets := rapid.SliceOfN(rapid.StringMatching(`[.,:]{4,24}`), 1, 3).Draw(t, "secrets")
		text := strings.Join(rapid.SliceOf(rapid.OneOf(rapid.SampledFrom(secrets), rapid.StringMatching(`[.,:\n]{0,30}`))).Draw(t, "parts"), "")
		want := []byte(text)
		for i := range text {
			for _, secret := range secrets {
				if strings.HasPrefix(text[i:], secret) {
					copy(want[i:], strings.Repeat("*", len(secret)))
				}
			}
		}
		if got := stream(mask.New(secrets), text, rapid.SliceOf(rapid.IntRange(0, 20)).Draw(t, "sizes")); got != string(want) {
			t.Fatalf("got %q, want %q", got, want)
		}
	})
}

func TestWhatIsHeldBackDoesNotDependOnTheSecret(t *testing.T) {
	for text, want := range map[string]string{"data: 1\n\n": "data: 1\n\n", `{"n":1}`: `{"n":1}`, "guess hunt": "guess ", "guess zzzz": "guess "} {
		var out bytes.Buffer
		_, _ = io.WriteString(mask.New([]string{"hunter2hunter2"}).Writer(&out), text)
		if out.String() != want {
			t.Errorf("of %q, %q went out at once, want %q", text, out.String(), want)
		}
	}
}

func BenchmarkWriter(b *testing.B) {
	noise := make([]byte, 64<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	for name, data := range map[string][]byte{"binary": noise, "text": []byte(base64.StdEncoding.EncodeToString(noise))} {
		b.Run(name, func(b *testing.B) {
			w := mask.New([]string{"ghp_Zx81kQm3TtB7vLw0aHc5YeRn2UdJ6sPf9GiO", "agent:ghp_Zx81kQm3TtB7vLw0aHc5YeRn2UdJ6sPf9GiO"}).Writer(io.Discard)
			b.SetBytes(int64(len(data)))
			for b.Loop() {
				_, _ = w.Write(data)
			}
		})
	}
}
