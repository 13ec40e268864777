package web

import (
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

var pageURL = &url.URL{Scheme: "https", Host: "wiki.example.com", Path: "/team/page.html"}

func TestMarkdown(t *testing.T) {
	for name, c := range map[string]struct{ html, want string }{
		"title and text":   {"<title> A\n page </title><h2>Part</h2><p>one\n  two<p>three<br>four<hr>five", "Title: A page\n\n## Part\n\none two\n\nthree\nfour\n\n---\n\nfive"},
		"title said once":  {"<title>Guide</title><h1>Guide</h1>", "# Guide"},
		"text as written":  {"<p>a_b * c &lt;T&gt; &amp; 1. [x]", "a_b * c <T> & 1. [x]"},
		"marks":            {"x<b> bold </b><em>it</em> <del>no</del> <code>a`b</code><strong></strong> 2<sup>8</sup>", "x **bold** *it* ~~no~~ `` a`b `` 2^8"},
		"misnested marks":  {"<b>a <i>b</b> c</i> d", "**a *b*** *c* d"},
		"relative links":   {`<a href="../x y?a=1&amp;b=(2)">up</a> <a href=//cdn.example.com/f>cdn</a> <img src=i.png alt="a cat">`, "[up](https://wiki.example.com/x%20y?a=1&b=%282%29) [cdn](https://cdn.example.com/f) ![a cat](https://wiki.example.com/team/i.png)"},
		"base":             {`<base href="/v2/"><base href="/v3/"><a href=doc>d</a>`, "[d](https://wiki.example.com/v2/doc)"},
		"dead links":       {`<a href="JavaScript:go()">a</a> <a href="#top">b</a> <a name=x>c</a> <img src="data:image/png;base64,AAAA" alt=d>`, "a b c d"},
		"link over blocks": {`<a href=/p><h3>T</h3><p>d</p></a>`, "### [T](https://wiki.example.com/p)\n\n[d](https://wiki.example.com/p)"},
		"lists":            {"<ol start=9><li>a<ul><li>b<li><p>c<p>d</ul><li>e<li></ol>f", "9. a\n   - b\n\n   - c\n\n     d\n10. e\n\nf"},
		"quote":            {"<blockquote><p>a<p>b<blockquote>c</blockquote></blockquote>d", "> a\n>\n> b\n>\n> > c\n\nd"},
		"code":             {"<pre><code class='x language-go'>\r\nif a &lt; b {\r\n\t<b>f</b>(\"```\")\n\n}\n</code></pre>", "````go\nif a < b {\n\tf(\"```\")\n\n}\n````"},
		"code in a list":   {"<ul><li>run<pre>a\n b</pre></ul>", "- run\n\n  ```\n  a\n   b\n  ```"},
		"table":            {"<table><caption>Cap</caption><tr><th><th>B<tr><td>a|b<td><p>c<p><b>d<tr><td>e<td></table>f", "Cap\n\n|  | B |\n| --- | --- |\n| a\\|b | c **d** |\n| e | |\n\nf"},
		"lists in cells":   {"<table><tr><td>5<td><ol><li>a<li>b</ol><td><blockquote>c</table>", "| 5 | 1. a 2. b | > c |\n| --- | --- | --- |"},
		"spans":            {"<table><tr><td rowspan=2>a<td colspan=2>b<tr><td>c<td>d</table>", "| a | b | |\n| --- | --- | --- |\n|  | c | d |"},
		"layout table":     {"<table><tr><td><h1>T</h1><p>a<td><table><td>x<td>y</table></table>", "# T\n\na\n\n| x | y |\n| --- | --- |"},
		"open drawing":     {"a<svg><svg><text>x</text><p>b</p>c", "a\n\nb\n\nc"},
		"hidden":           {"a<script>if (1<2) '<p>'</script><style>p{}</style><!-- c --><template><template></template>t</template><svg><title>icon</title><path/></svg><svg/>b", "ab"},
		"noscript":         {"<noscript><p>Plain version</p></noscript>", "Plain version"},
		"upper case":       {"<H1>T</H1><A HREF='/x'>l</A>", "# T\n\n[l](https://wiki.example.com/x)"},
	} {
		if got, whole := markdown(c.html, pageURL); got != c.want || !whole {
			t.Errorf("%s:\n got %q\nwant %q", name, got, c.want)
		}
	}
}

func TestMarkdownKeepsEveryWordInOrder(t *testing.T) {
	tags := strings.Fields("p div br hr h1 h2 ul ol li blockquote pre code b i a table tr td th span")
	word := regexp.MustCompile(`w\d+w`)
	rapid.Check(t, func(t *rapid.T) {
		var source strings.Builder
		var want []string
		for i, tag := range rapid.SliceOfN(rapid.SampledFrom(tags), 0, 300).Draw(t, "tags") {
			form := rapid.SampledFrom([]string{"<%s>", "<%s>", "</%s>", "<%s href=/x colspan=3 rowspan=2>"}).Draw(t, "form")
			fmt.Fprintf(&source, form, tag)
			if rapid.Bool().Draw(t, "text") {
				want = append(want, fmt.Sprintf("w%dw", i))
				source.WriteString(want[len(want)-1])
			}
		}
		if got, _ := markdown(source.String(), pageURL); !slices.Equal(word.FindAllString(got, -1), want) {
			t.Fatalf("%s\ngave\n%s", source.String(), got)
		}
	})
}

// awkwardPages are shapes that cost a tree-building converter far more than their size.
func awkwardPages(size int) map[string]string {
	fill := func(unit string) string { return strings.Repeat(unit, size/len(unit)) }
	return map[string]string{
		"usual":        fill(`<h2>Part</h2><p>Some <b>plain</b> words, and <a href="../a/b">a link</a> among more words.</p><ul><li>one<li>two</ul>`),
		"deep divs":    fill("<div>x"),
		"deep quotes":  fill("<blockquote>x<br>"),
		"deep tables":  fill("<table><tr><td>x"),
		"marks":        fill("<b>x</b><code>`</code>"),
		"stray ends":   fill("x</b></li>"),
		"wide row":     "<table><tr>" + fill("<td colspan=999999999 rowspan=999999999>x"),
		"long link":    `<a href="/` + strings.Repeat("a", 8000) + `">` + fill("<p>x"),
		"long base":    `<base href="/` + strings.Repeat("a/", 4000) + `">` + fill("<a href=x>"),
		"indented pre": strings.Repeat("<blockquote>", 40) + "<pre>" + fill("x\n"),
		"attributes":   "<p " + fill("a=b ") + ">x",
	}
}

func TestAwkwardPagesStayWithinBounds(t *testing.T) {
	t.Parallel()
	for name, source := range awkwardPages(1 << 20) {
		text, whole := markdown(source+"<p>THE END", pageURL)
		if len(text) > maxMarkdownBytes+1<<20 || whole && !strings.Contains(text, "THE END") {
			t.Errorf("%s: %d bytes, whole %v", name, len(text), whole)
		}
	}
}

func BenchmarkMarkdown(b *testing.B) {
	for _, size := range []int{200_000, 2_000_000} {
		for name, source := range awkwardPages(size) {
			b.Run(fmt.Sprintf("%s/%d", name, size), func(b *testing.B) {
				b.SetBytes(int64(len(source)))
				for b.Loop() {
					markdown(source, pageURL)
				}
			})
		}
	}
}
