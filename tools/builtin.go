package tools

import "encoding/json"

// Sandboxed returns the definitions of the tools that run inside a sandbox. Their names and inputs are those of
// agent_toolset_20260401.
func Sandboxed() []Definition {
	const filePath = `"file_path":{"type":"string","description":"Absolute, or relative to /workspace."}`
	const searchPath = `"path":{"type":"string","description":"Where to search. The default is /workspace."}`
	return []Definition{{
		Name: "bash",
		Description: "Run a command in a persistent bash shell in a Linux sandbox. The directory, variables and background " +
			"jobs last between calls. Standard input is empty and there is no terminal. Output over 100,000 characters " +
			"is saved to a file, and the result gives its path.",
		InputSchema: json.RawMessage(`{"type":"object","properties":{` +
			`"command":{"type":"string","description":"The command. Required unless restart is true."},` +
			`"restart":{"type":"boolean","description":"End the shell and its jobs, and start a fresh one in /workspace."},` +
			`"timeout_ms":{"type":"integer","description":"The default is 300000 (5 minutes), and the most is 3600000."}}}`),
	}, {
		Name: "read",
		Description: "Read a file in the sandbox. Text comes as it is, without line numbers. Images and PDFs come as " +
			"content that you can see. Use view_range for part of a long file.",
		InputSchema: json.RawMessage(`{"type":"object","properties":{` + filePath + `,` +
			`"view_range":{"type":"array","items":{"type":"integer"},"minItems":2,"maxItems":2,` +
			`"description":"The first and last line, counted from 1. A last line of 0 or less means the end of the file."}},` +
			`"required":["file_path"]}`),
	}, {
		Name:        "write",
		Description: "Create or replace a file in the sandbox. Missing directories are made.",
		InputSchema: json.RawMessage(`{"type":"object","properties":{` + filePath + `,` +
			`"content":{"type":"string","description":"The whole new content."}},"required":["file_path","content"]}`),
	}, {
		Name: "edit",
		Description: "Replace literal text in a file in the sandbox. old_string must occur exactly once, unless " +
			"replace_all is true.",
		InputSchema: json.RawMessage(`{"type":"object","properties":{` + filePath + `,` +
			`"old_string":{"type":"string","description":"The exact text to find."},` +
			`"new_string":{"type":"string","description":"The text to put in its place."},` +
			`"replace_all":{"type":"boolean","description":"Replace every occurrence."}},` +
			`"required":["file_path","old_string","new_string"]}`),
	}, {
		Name:        "glob",
		Description: "List the files in the sandbox whose paths match a pattern, newest first, up to 200.",
		InputSchema: json.RawMessage(`{"type":"object","properties":{` +
			`"pattern":{"type":"string","description":"A glob with ** and braces, such as **/*.{go,md}."},` +
			searchPath + `},"required":["pattern"]}`),
	}, {
		Name: "grep",
		Description: "Search files in the sandbox for a regular expression, and list matches as path:line:text. It passes " +
			"over .git, git-ignored files and binary files.",
		InputSchema: json.RawMessage(`{"type":"object","properties":{` +
			`"pattern":{"type":"string","description":"A regular expression in RE2 syntax. (?i) ignores case."},` +
			searchPath + `},"required":["pattern"]}`),
	}}
}

// IsSandboxed reports whether name is one of the tools that Sandboxed defines.
func IsSandboxed(name string) bool {
	switch name {
	case "bash", "read", "write", "edit", "glob", "grep":
		return true
	}
	return false
}
