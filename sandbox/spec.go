package sandbox

import (
	"context"
	"maps"
	"path"
	"runtime"
	"slices"
	"strconv"

	"github.com/containerd/containerd/v2/contrib/seccomp"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/envworker/envworker/tools"
)

const (
	// SharedPath is where a sandbox sees its SharedDir, read-only.
	SharedPath = "/.envworker"

	hostname  = "sandbox"
	cpuPeriod = 100_000 // microseconds
	// guestTasks is room above the workload's process limit for the guest's threads, without which it would die.
	guestTasks = 64
)

// Spec describes a sandbox.
type Spec struct {
	Image *Image
	// Runtime is the name or path of an OCI runtime.
	Runtime string
	Memory  int64
	CPUs    float64
	PIDs    int
	// DiskFile holds all that the sandbox writes. One that is missing is made with DiskSize. It must never come from
	// outside the host, since the kernel mounts it.
	DiskFile string
	DiskSize int64
	// Env overrides the image's variables, as NAME=value.
	Env []string
	// Mounts maps paths inside to paths on the host. They are read-only, and show what an unprivileged user sees.
	Mounts map[string]string
}

func (s Spec) cpuQuota() int64  { return int64(s.CPUs * cpuPeriod) }
func (s Spec) taskLimit() int64 { return int64(s.PIDs + guestTasks) }

// capabilities count only in the sandbox's own user namespace. They are Docker's, less raw sockets and device nodes.
var capabilities = []string{"CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FSETID", "CAP_FOWNER", "CAP_SETGID", "CAP_SETUID",
	"CAP_SETFCAP", "CAP_SETPCAP", "CAP_NET_BIND_SERVICE", "CAP_SYS_CHROOT", "CAP_KILL", "CAP_AUDIT_WRITE"}

// ociSpec starts from containerd's default, which has the PID, mount, network, IPC and UTS namespaces, the masked
// paths and the device rules.
func (s *Sandbox) ociSpec(ctx context.Context, spec Spec) (*oci.Spec, error) {
	ids := []specs.LinuxIDMapping{{HostID: uint32(s.IDs), Size: idsPerSandbox}}
	options := []oci.SpecOpts{
		oci.WithRootFSPath(s.staging().path("root")),
		oci.WithProcessArgs(path.Join(SharedPath, "guest"), strconv.Itoa(spec.PIDs), strconv.FormatInt(spec.Memory, 10)),
		oci.WithEnv(spec.Image.env),
		oci.WithEnv(spec.Env),
		oci.WithHostname(hostname),
		oci.WithUserNamespace(ids, ids),
		oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.CgroupNamespace}),
		oci.WithCapabilities(capabilities),
		oci.WithNoNewPrivileges,
		oci.WithCgroup(string(s.cgroup)),
		oci.WithMemoryLimit(uint64(spec.Memory)),
		oci.WithCPUCFS(spec.cpuQuota(), cpuPeriod),
		oci.WithPidsLimit(spec.taskLimit()),
		oci.WithAnnotations(map[string]string{shimGroupAnnotation: s.Shim}),
	}
	out, err := oci.GenerateSpec(namespaces.WithNamespace(ctx, s.runtime.name), nil, &containers.Container{ID: s.ID}, options...)
	if err != nil {
		return nil, err
	}
	out.Version = "1.0.2" // nothing here is newer, and Debian 12's crun refuses a later one
	out.Process.User = specs.User{UID: spec.Image.uid, GID: spec.Image.gid, AdditionalGids: spec.Image.groups, Umask: new(uint32(0o022))}
	out.Process.Rlimits = []specs.POSIXRlimit{{Type: "RLIMIT_CORE"}} // a core pattern can pipe to a program on the host
	out.Mounts = s.mounts(spec)
	out.Linux.ReadonlyPaths = append(out.Linux.ReadonlyPaths, "/sys/fs/cgroup") // on v1, runc leaves a writable tmpfs there
	out.Linux.Sysctl = map[string]string{"net.ipv4.ip_unprivileged_port_start": "0"}
	out.Linux.Seccomp = seccomp.DefaultProfile(out)
	// Each further architecture is more kernel within reach, and as long again to compile.
	out.Linux.Seccomp.Architectures = map[string][]specs.Arch{"amd64": {specs.ArchX86_64}, "arm64": {specs.ArchAARCH64}}[runtime.GOARCH]
	if memory := out.Linux.Resources.Memory; s.runtime.cgroup.accountsSwap() {
		memory.Swap = memory.Limit // the two together, so no swap
	} else if !unified() {
		memory.Swappiness = new(uint64(0))
	}
	if spec.Image.uid != 0 {
		out.Process.Capabilities = &specs.LinuxCapabilities{Bounding: capabilities}
	}
	return out, nil
}

// mounts leaves three places to write: the disk, and /dev and /dev/shm, which are small and count as memory.
func (s *Sandbox) mounts(spec Spec) []specs.Mount {
	kernel := func(kind, target string, options ...string) specs.Mount {
		return specs.Mount{Type: kind, Source: kind, Destination: target, Options: append(options, "nosuid")}
	}
	bind := func(source, target string, options ...string) specs.Mount {
		// Without rprivate, crun keeps it a peer of the host's mount, and what is mounted below it shows on the host.
		return specs.Mount{Type: "bind", Source: source, Destination: target, Options: append(options, "rbind", "rprivate", "nosuid", "nodev")}
	}
	mounts := []specs.Mount{
		kernel("proc", "/proc", "noexec", "nodev"),
		kernel("tmpfs", "/dev", "mode=755", "size=1m", "nr_inodes=1024"),
		kernel("devpts", "/dev/pts", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5", "max=256"),
		kernel("tmpfs", "/dev/shm", "nodev", "mode=1777", "size="+strconv.FormatInt(spec.Memory/4, 10), "nr_inodes=8192"),
		kernel("sysfs", "/sys", "noexec", "nodev", "ro"),
		kernel("cgroup", "/sys/fs/cgroup", "noexec", "nodev", "ro"), // runtimes size their heaps and pools by it
		bind(s.SharedDir(), SharedPath, "ro"),
		bind(s.staging().path("guest"), path.Join(SharedPath, "guest"), "ro"),
	}
	if !spec.Image.fillsWorkspace {
		// Straight on the disk, which is quicker than through the overlay.
		mounts = append(mounts, bind(s.staging().path("disk", "workspace"), tools.Workspace))
	}
	for _, dir := range spec.Image.hostDirs {
		mounts = append(mounts, bind(dir, dir, "ro", "rro"))
	}
	for _, target := range slices.Sorted(maps.Keys(spec.Mounts)) {
		mounts = append(mounts, bind(spec.Mounts[target], target, "ro", "rro"))
	}
	return mounts
}
