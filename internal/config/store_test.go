package config

import "testing"

func TestWorkspaceStoreProblems(t *testing.T) {
	const role, server = "workspace_store: {iam_role: true, ", "endpoint: 'https://s3.example.com'"
	wantProblems(t, map[string]string{
		role + "bucket: files}":                                        "c.yaml:1:18: workspace_store: endpoint must be",
		role + "bucket: files, endpoint: s3.example.com}":              "endpoint must be",
		role + "bucket: files, endpoint: 'https://example.com/files'}": "no bucket or credentials",
		role + "bucket: files, endpoint: 'https://a:b@example.com'}":   "no bucket or credentials",
		role + "bucket: files, endpoint: 'http://example.com'}":        "plain_http",
		role + server + "}":                                      "not a bucket's name",
		role + server + ", bucket: 's3://files'}":                "not a bucket's name",
		role + server + ", bucket: files, prefix: a/../b}":       "not a plain path",
		role + server + ", bucket: files, access_key: {env: A}}": "either access_key and secret_key",
		"workspace_store: {" + server + ", bucket: files}":       "either access_key and secret_key",
	})
	if store, err := mustParse(t, "workspace_store: {}").WorkspaceStore.Store(); store != nil || err != nil {
		t.Errorf("with no bucket, got %v, %v", store, err)
	}
}

func TestWorkspaceStoreReadsItsKeysAtEachUse(t *testing.T) {
	store, err := mustParse(t, "workspace_store: {endpoint: 'http://127.0.0.1:8333/', bucket: files, prefix: /a/b/, "+
		"access_key: {env: STORE_ID}, secret_key: {env: STORE_KEY}}").WorkspaceStore.Store()
	if err != nil || store.Prefix != "a/b" {
		t.Fatalf("got %+v, %v", store, err)
	}
	t.Setenv("STORE_ID", "id")
	if _, _, err := store.Keys(); err == nil {
		t.Error("a key that is not set gave no error")
	}
	t.Setenv("STORE_KEY", "key")
	if access, secret, err := store.Keys(); access != "id" || secret != "key" || err != nil {
		t.Errorf("got %q, %q, %v", access, secret, err)
	}
}
