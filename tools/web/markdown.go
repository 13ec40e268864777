package web

import (
	"bytes"
	"cmp"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/html"
	"golang.org/x/net/html/atom"
)

const (
	// maxNesting bounds lists, quotes and tables inside each other. Deeper ones keep their text and lose their shape.
	maxNesting = 48
	// maxMarkdownBytes bounds the output, which indents and absolute links can make longer than the page.
	maxMarkdownBytes = 16 << 20
)

// markdown converts a page, and reports whether all of it fitted. It makes one pass over the tokens and builds no
// tree, so that time and memory grow only with the page's size, whatever its shape. Text is not escaped: a model reads
// it as written, and secrets stay recognisable.
func markdown(source string, address *url.URL) (text string, whole bool) {
	p := page{base: address}
	tokens := html.NewTokenizer(strings.NewReader(source))
	for kind := tokens.Next(); kind != html.ErrorToken && !p.full(); kind = tokens.Next() {
		if kind == html.TextToken {
			p.text(tokens.Text())
			continue
		}
		name, hasAttributes := tokens.TagName()
		tag := atom.Lookup(name)
		if kind == html.EndTagToken {
			p.end(tag)
			continue
		}
		if tag == atom.Noscript || kind == html.SelfClosingTagToken {
			tokens.NextIsNotRawText()
		}
		p.start(tag, readAttributes(tokens, hasAttributes))
		if kind == html.SelfClosingTagToken && isHidden(tag) {
			p.end(tag)
		}
	}
	p.closeFrom(0)
	p.closeMarks(0)
	text = string(p.out)
	if p.title != "" && !strings.HasPrefix(text, "# "+p.title) {
		text = strings.TrimSpace("Title: " + p.title + "\n\n" + text)
	}
	return text, !p.full()
}

// attributes are those that Markdown can show.
type attributes struct {
	address, alt, class     string
	start, colspan, rowspan int
}

func readAttributes(tokens *html.Tokenizer, more bool) attributes {
	a := attributes{start: 1}
	for more {
		var key, value []byte
		switch key, value, more = tokens.TagAttr(); string(key) {
		case "href", "src":
			a.address = string(value)
		case "alt":
			a.alt = string(value)
		case "class":
			a.class = string(value)
		case "start":
			a.start, _ = strconv.Atoi(string(value)) // a browser passes over a bad number too
		case "colspan":
			a.colspan, _ = strconv.Atoi(string(value))
		case "rowspan":
			a.rowspan, _ = strconv.Atoi(string(value))
		}
	}
	return a
}

// page is the state of one conversion.
type page struct {
	writer
	base     *url.URL
	rebased  bool // by a <base>, of which only the first counts
	title    string
	verbatim []byte // the text of the open <pre> or <title>
	language string // of the open <pre>
}

// isHidden reports whether an element's content is no part of the page's text.
func isHidden(tag atom.Atom) bool {
	switch tag {
	case atom.Script, atom.Style, atom.Template, atom.Svg, atom.Iframe, atom.Noembed, atom.Noframes, atom.Title:
		return true
	}
	return false
}

func headingLevel(tag atom.Atom) int {
	return 1 + slices.Index([]atom.Atom{atom.H1, atom.H2, atom.H3, atom.H4, atom.H5, atom.H6}, tag)
}

// kindOf gives one name to tags that mean the same, so that either ends the other.
func kindOf(tag atom.Atom) atom.Atom {
	switch tag {
	case atom.H2, atom.H3, atom.H4, atom.H5, atom.H6:
		return atom.H1
	case atom.Th:
		return atom.Td
	case atom.Strong:
		return atom.B
	case atom.Em:
		return atom.I
	case atom.Del, atom.Strike:
		return atom.S
	case atom.Kbd, atom.Samp, atom.Tt:
		return atom.Code
	case atom.Menu:
		return atom.Ul
	}
	return tag
}

// separate puts the white space that stands at each end of an element that has no other meaning.
func (p *page) separate(tag atom.Atom) {
	switch tag {
	case atom.P, atom.Dl, atom.Article, atom.Section, atom.Main, atom.Header, atom.Footer, atom.Nav, atom.Aside,
		atom.Figure, atom.Details, atom.Form, atom.Fieldset, atom.Address, atom.Caption:
		p.breakLine(2)
	case atom.Div, atom.Dt, atom.Dd, atom.Figcaption, atom.Summary, atom.Legend, atom.Center, atom.Option:
		p.breakLine(1)
	case atom.Button, atom.Label, atom.Textarea:
		p.space = true
	}
}

func (p *page) text(text []byte) {
	switch top := p.top(); {
	case top == atom.Pre || top == atom.Title:
		p.verbatim = append(p.verbatim, text...)
	case !isHidden(top):
		p.words(text)
	}
}

// endsDrawing reports whether a tag ends an <svg> that was left open, as it does in a browser.
func endsDrawing(tag atom.Atom) bool {
	return slices.Contains([]atom.Atom{atom.P, atom.Div, atom.H1, atom.Ul, atom.Ol, atom.Li, atom.Dl, atom.Table, atom.Pre, atom.Blockquote}, kindOf(tag))
}

func (p *page) start(tag atom.Atom, a attributes) {
	for p.top() == atom.Svg && endsDrawing(tag) {
		p.closeFrom(len(p.blocks) - 1)
	}
	kind, top := kindOf(tag), p.top()
	switch {
	case isHidden(top):
		if tag == top { // so that the inner end tag does not end the outer element
			p.push(block{tag: tag})
		}
	case isHidden(tag) && (tag != atom.Title || top != atom.Pre):
		// This goes beyond maxNesting, or a script would show as text.
		p.blocks = append(p.blocks, block{tag: tag})
	case top == atom.Pre:
		p.startInPre(tag, a)
	case kind == atom.A:
		p.endMark(atom.A)
		if address := p.resolve(a.address); address != "" {
			p.startMark(atom.A, "[", "]("+address+")")
		}
	case kind == atom.B:
		p.startMark(kind, "**", "**")
	case kind == atom.I:
		p.startMark(kind, "*", "*")
	case kind == atom.S:
		p.startMark(kind, "~~", "~~")
	case kind == atom.Code:
		p.startMark(kind, "`", "`")
	case kind == atom.Sup:
		p.startMark(kind, "^", "")
	case kind == atom.Img:
		if address := p.resolve(a.address); address != "" {
			p.words([]byte("![" + strings.TrimSpace(a.alt) + "](" + address + ")"))
		} else {
			p.words([]byte(a.alt))
		}
	case kind == atom.Base && !p.rebased && a.address != "":
		if base, err := p.base.Parse(strings.TrimSpace(a.address)); err == nil && len(a.address) <= maxURLBytes {
			p.base, p.rebased = base, true
		}
	default:
		p.startBlock(tag, a)
	}
}

func (p *page) startInPre(tag atom.Atom, a attributes) {
	switch tag {
	case atom.Br:
		p.verbatim = append(p.verbatim, '\n')
	case atom.Div: // highlighters wrap each line in one
		if !bytes.HasSuffix(p.verbatim, []byte("\n")) {
			p.verbatim = append(p.verbatim, '\n')
		}
	case atom.Code:
		p.language = cmp.Or(languageOf(a.class), p.language)
	}
}

func (p *page) startBlock(tag atom.Atom, a attributes) {
	switch kind := kindOf(tag); kind {
	case atom.Br:
		p.breakLine(min(p.breaks+1, 2))
	case atom.Hr:
		p.breakLine(2)
		p.word([]byte("---"))
		p.breakLine(2)
	case atom.H1:
		p.end(atom.H1)
		p.leaveGrid()
		p.push(block{tag: kind, gap: 2, opener: strings.Repeat("#", headingLevel(tag)) + " "})
	case atom.Pre:
		p.leaveGrid()
		p.push(block{tag: kind, gap: 2})
		p.language = languageOf(a.class)
	case atom.Blockquote:
		p.push(block{tag: kind, gap: 2, opener: "> ", indent: "> "})
	case atom.Ul, atom.Ol:
		gap := 2
		if p.find(atom.Li) >= 0 {
			gap = 1
		}
		p.push(block{tag: kind, gap: gap, number: a.start})
	case atom.Li:
		p.startItem()
	case atom.Table:
		p.leaveGrid()
		p.push(block{tag: kind, gap: 2, grid: &grid{}})
	case atom.Tr:
		p.startRow()
	case atom.Td:
		p.startCell(a)
	default:
		p.separate(tag)
	}
}

func (p *page) startItem() {
	marker := "- "
	if i := max(p.find(atom.Ul), p.find(atom.Ol)); i >= 0 {
		p.closeFrom(i + 1)
		if list := &p.blocks[i]; list.tag == atom.Ol {
			marker = strconv.Itoa(list.number) + ". "
			list.number++
		}
	} else {
		p.end(atom.Li)
	}
	p.push(block{tag: atom.Li, gap: 1, opener: marker, indent: strings.Repeat(" ", len(marker))})
}

func (p *page) end(tag atom.Atom) {
	kind, top := kindOf(tag), p.top()
	switch i := p.find(kind); {
	case isHidden(top) && tag != top:
	case i >= 0:
		p.closeFrom(i)
	case top != atom.Pre:
		p.endMark(kind)
		p.separate(tag)
	}
}

// closeFrom ends the block at index i and all that are inside it.
func (p *page) closeFrom(i int) {
	for len(p.blocks) > i {
		switch p.top() {
		case atom.Title:
			p.title = cmp.Or(p.title, string(bytes.Join(bytes.Fields(p.verbatim), []byte(" "))))
			p.verbatim = nil
		case atom.Pre:
			p.fenced(p.verbatim, p.language)
			p.verbatim = nil
		case atom.Td:
			p.closeMarks(0)
			p.marks = nil // as in a browser, an unclosed mark ends with its cell
		case atom.Tr:
			p.endRow()
		}
		p.pop()
	}
}

// resolve returns an absolute address for a link, or nothing if it leads nowhere that the model could go.
func (p *page) resolve(reference string) string {
	reference = strings.TrimSpace(reference)
	if reference == "" || reference[0] == '#' || len(reference) > maxURLBytes {
		return ""
	}
	target, err := p.base.Parse(reference)
	p.linked += len(p.base.Host) + len(p.base.Path)
	if err != nil || target.Scheme == "data" || target.Scheme == "javascript" {
		return ""
	}
	return linkEscaper.Replace(target.String())
}

var linkEscaper = strings.NewReplacer(" ", "%20", "(", "%28", ")", "%29")

func languageOf(class string) string {
	for name := range strings.FieldsSeq(class) {
		if language, ok := strings.CutPrefix(name, "language-"); ok {
			return language
		}
	}
	return ""
}
