# Every key of envworker's config. All are optional. A value is the default unless its comment says "example".
# Sizes are like 512MiB or 2GB, and times like 30s, 12h or 7d. Relative paths start at this file's directory.
# A secret is never written here: give {env: NAME} or {file: PATH}.

state_dir: /var/lib/envworker
max_sessions: 64          # sessions that are awake at once
max_memory: 48GiB         # example; for all sandboxes together. The default is 80% of the host's memory
disk_reserve: 2GiB        # free space that is kept on the state directory's disk
drain: 30s                # how long running calls get after SIGTERM
disabled_tools: [web_search]   # example; names or patterns such as tickets_*, refused in every session

# --- Control planes. Managed Agents is set by variables: see docs/managed-agents.md.

managed:
  key: {file: /etc/envworker/environment-key}   # example; in place of ANTHROPIC_ENVIRONMENT_KEY. SIGHUP reads it again
  memory_sync: 15s        # the least time between looks at a memory store for the changes of others
  recheck_after: 1m       # a session whose event stream is silent for this long is read afresh

link:                     # a worker's link to a hub: see docs/hub.md
  url: wss://hub.example.com/v1/link     # example; the default is $ENVWORKER_LINK_URL
  token: {file: /etc/envworker/link-token}   # example; the default is $ENVWORKER_LINK_TOKEN
  labels: {region: eu}    # example; matched against a new session's worker_labels
  tls:
    ca_file: /etc/envworker/corp-ca.pem  # example; the default is $ENVWORKER_CA_FILE
  allow_plaintext: false  # true permits ws:// beyond loopback, as does ENVWORKER_ALLOW_PLAINTEXT=true
  ping: 15s               # after three of these in silence, the link is dialled again

hub:                      # the hub command
  listen: 127.0.0.1:8470
  api_token: {file: /etc/envworker/api-token}     # example; one or more, a line each. The default is $ENVWORKER_API_TOKEN
  link_token: {file: /etc/envworker/link-token}   # example; likewise, and the default is $ENVWORKER_LINK_TOKEN
  tls: {cert_file: /etc/envworker/hub.pem, key_file: /etc/envworker/hub-key.pem}   # example
  allow_plaintext: false  # true permits listening beyond loopback without TLS
  wait: 30s               # for a worker that is away, or one with room, before answering 503
  ping: 15s

# --- Sandboxes

sandbox:
  image: host             # or an OCI reference, or the path of an image archive
  runtime: runc           # any OCI runtime, such as crun
  memory: 2GiB
  cpus: 2
  pids: 1024              # processes and threads
  disk: 10GiB             # everything that a session writes
  warm: 8                 # sandboxes started ahead of need
  env: {TZ: UTC}          # example
  mounts:                 # example; path inside: path on the host, always read-only
    /data: /srv/datasets
  setup: git clone "$SESSION_REPO" .   # example; runs inside before the first call, with metadata as SESSION_<KEY>
  mcp_tools: [docs, tickets_get_*]     # example; the MCP servers and tools that sessions get. The default is all

  network:                # example; see docs/network.md. The default is no network
    allow:                # a host covers its subdomains; ports 80 and 443 unless one is given
      - github.com
      - db.corp.internal:5432
      - 10.20.0.0/16:8080
      - preset:registries # the public package registries; preset:internet is every public address
    hosts: {db.corp.internal: 10.20.0.7}   # pinned addresses, which may be loopback
    ca_file: /etc/envworker/corp-ca.pem    # trusted in sandboxes and by the web tools
    proxy:
      url: http://proxy.corp.internal:3128
      username: agents
      password: {file: /etc/envworker/proxy-password}
      bypass: [corp.internal, 10.0.0.0/8]  # dialled directly
      send_names: false   # true lets the proxy resolve the names in allow, in place of the checked address

  secrets:                # example; the variable holds a placeholder, swapped in request headers to these hosts
    GITHUB_TOKEN:
      value: {file: /etc/envworker/github-token}
      hosts: [github.com, api.github.com]

profiles:                 # example; overrides of sandbox, picked by a session's envworker.profile metadata
  data: {image: registry.corp.internal/agents/data:3, memory: 8GiB, warm: 1}

lifecycle:                # times since a session's last call
  freeze_after: 1m        # once it also has no traffic and uses next to no CPU
  max_background: 4h      # frozen even though it is still busy
  stop_after: 1d          # processes end, and files stay
  delete_after: 7d
  delete_ended_after: 1d  # once Managed Agents has ended the session

containerd:
  address: /run/containerd/containerd.sock   # example; the default is the embedded daemon

registries:               # example; by host and port. Docker's credential file is read too
  docker.io:
    mirrors: [registry.corp.internal]
  registry.corp.internal:
    username: agents
    password: {file: /etc/envworker/registry-password}
    plain_http: false     # loopback registries may use it without this
    tls:
      ca_file: /etc/envworker/corp-ca.pem
      cert_file: /etc/envworker/client.pem
      key_file: /etc/envworker/client-key.pem

workspace_store:          # example; lets a Managed Agents session's files follow it between workers
  endpoint: https://s3.us-east-1.amazonaws.com
  bucket: agent-workspaces
  prefix: prod
  region: us-east-1       # the default is to ask the server
  access_key: {env: AWS_ACCESS_KEY_ID}
  secret_key: {env: AWS_SECRET_ACCESS_KEY}
  iam_role: false         # true uses the role of the pod, task or instance in place of keys
  plain_http: false       # loopback endpoints may use it without this
  tls: {ca_file: /etc/envworker/corp-ca.pem}

# --- Tools outside the sandbox

mcp_servers:              # example; tool T of server S is the custom tool S_T. See docs/mcp.md
  docs:
    command: [docs-mcp, --stdio]
    env: {DOCS_TOKEN: {env: DOCS_TOKEN}, LOG_LEVEL: warn}   # text or secrets; with PATH, HOME and LANG, all that it gets
    dir: /srv/docs        # the default is an empty directory of its own
    user: docs            # a name or UID:GID; the default is nobody
    per_session: false    # true gives each session its own process or connection
  tickets:
    url: https://tickets.corp.internal/mcp   # Streamable HTTP or legacy SSE; text, or a secret
    bearer_token: {file: /etc/envworker/tickets-token}
    headers: {X-Team: agents}                # text or secrets
    tls: {ca_file: /etc/envworker/corp-ca.pem}   # cert_file and key_file give a client certificate
    allow: [search, get_*]                   # the server's own names; the default is all
    deny: [get_salary]
    descriptions: {search: Search the support tickets. Use it before you file one.}
    metadata: [user_id]   # keys of a session's metadata that each call passes on; the default is none
    timeout: 2m           # for a call
    connect_timeout: 30s
    concurrency: 16       # calls at once; others wait
  billing:
    url: https://billing.corp.internal/mcp
    oauth:                # the client credentials grant
      token_url: https://login.corp.internal/oauth/token
      client_id: envworker
      client_secret: {env: BILLING_CLIENT_SECRET}
      scopes: [invoices.read]
      params: {audience: billing}

web_search:               # example; for link sessions. Without it, web_search is not offered
  url: https://searxng.corp.internal/search   # answers as SearXNG does with format=json
  headers: {Authorization: {env: SEARCH_AUTHORIZATION}}   # text, or a secret
  tls: {ca_file: /etc/envworker/corp-ca.pem}

# --- Seeing

audit:
  file: /var/lib/envworker/audit.jsonl   # the default is in state_dir
  max_size: 100MiB        # rotated at this size
  max_files: 10           # rotated files to keep
  stdout: false           # true also writes each line to standard output

metrics:
  listen: 127.0.0.1:9464  # example; serves /metrics, /healthz and /readyz. The default is no listener
