package mask

import (
	"fmt"
	"strings"
)

// notInURL is what every library escapes in a part of a URL.
const notInURL = " \"#$%&+,/:;<=>?@[\\]^`{|}"

// escapers write punctuation as common libraries do, where that differs from Go's encoding/json, net/url and html.
var escapers = []*strings.Replacer{
	escaper(`<>&='`, `\u%04x`, `\`, `\\`, `"`, `\"`), // Gson
	escaper("<>&'\"+`", `\u%04X`, `\`, `\\`),         // System.Text.Json
	escaper(notInURL, "%%%02X"),                      // encodeURIComponent
	escaper(notInURL+"!'()~", "%%%02X", " ", "+"),    // URLSearchParams, and Java's URLEncoder
	escaper(notInURL+"'~", "%%%02x", " ", "+"),       // .NET's HttpUtility
	htmlEscaper("'+", "&#%d;", `"`, "&#34;"),         // html/template
	htmlEscaper("'", "&#%d;"),                        // ERB
	htmlEscaper("'", "&#%03d;"),                      // PHP
	htmlEscaper("'", "&#x%X;"),                       // Python and React
	htmlEscaper("'`=", "&#x%X;"),                     // Handlebars
	htmlEscaper("`=/", "&#x%X;", "'", "&#39;"),       // Mustache
}

// escaper writes each of chars as its code in format. The pairs of old and new text come first.
func escaper(chars, format string, pairs ...string) *strings.Replacer {
	for _, c := range chars {
		pairs = append(pairs, string(c), fmt.Sprintf(format, c))
	}
	return strings.NewReplacer(pairs...)
}

func htmlEscaper(chars, format string, pairs ...string) *strings.Replacer {
	return escaper(chars, format, append(pairs, "&", "&amp;", "<", "&lt;", ">", "&gt;", `"`, "&quot;")...)
}
