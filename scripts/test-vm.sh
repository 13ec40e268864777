#!/bin/bash
# Boots Debian's stock kernel and systemd under QEMU, with cgroup v2 and no network, and runs tests there. `make test-vm`
# prepares what it needs. The arguments pick suites: runc, crun, systemd and container. RUN=PATTERN picks tests in them.
set -euo pipefail
cd "$(dirname "$0")/.."

core=(e2e/{sandbox,limits,crash,lifecycle,runtime}_test.go)
suites=${*:-runc crun systemd container}
work=$(mktemp -d -p /var/tmp envworker-vm-XXXXXX)
trap 'rm -rf "$work"' EXIT
files=$work/files
mkdir -p "$files/.cache" "$files/crun"
git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -x -C "$files"
cp -r bin "$files"
CGO_ENABLED=0 go test -c -tags deploy,vm -o "$files/e2e/test" ./e2e

cat >"$files/main" <<'END'
#!/bin/bash
exec >/dev/ttyS1 2>&1
stty -F /dev/ttyS1 raw
cd /mnt/e2e
export HOME=/root PATH=$PATH:/mnt/bin ENVWORKER_BIN=/mnt/bin ENVWORKER_IMAGE=/mnt/image.tar ENVWORKER_DIST=/mnt/dist
echo "Linux $(uname -r), $(stat -fc %T /sys/fs/cgroup)"
suite() {
	echo "=== $1"
	./test -test.v -test.timeout 2h -test.run "$2" || echo "envworker-vm: $1 failed" >/dev/ttyS0
}
END
for suite in $suites; do
	case $suite in
	runc | crun)
		cp .cache/debian.tar "$files/.cache"
		ln -sf /usr/bin/crun "$files/crun/runc" # so that every test has it with no change to its config
		printf 'PATH=/mnt/%s:$PATH ' "$suite" >>"$files/main"
		tests=("${core[@]}")
		;;
	systemd)
		mkdir "$files/dist"
		scripts/package.sh v0.0.1 amd64 bin "$files/dist"
		tests=(e2e/vm_test.go)
		;;
	container)
		# The image is built out here, where that is quick.
		image=${ENVWORKER_IMAGE:-$work/image.tar}
		[[ -f $image ]] || (cd e2e && ENVWORKER_IMAGE=$image "$files/e2e/test" -test.run '^TestContainer$/^image$')
		cp "$image" "$files/image.tar"
		cp "$(command -v docker-compose)" "$files/bin"
		tests=(e2e/deploy_container_test.go)
		;;
	*)
		echo "there is no suite $suite" >&2
		exit 2
		;;
	esac
	pattern=${RUN:-$(scripts/tests-in.sh "${tests[@]}")}
	printf 'suite %s %q\n' "$suite" "$pattern" >>"$files/main"
done
echo 'echo "envworker-vm: done" >/dev/ttyS0' >>"$files/main"
mkfs.ext4 -q -d "$files" "$work/files.ext4" 8G >/dev/null

# A /dev/kvm with no virtualization in the processor behind it cannot run a stock kernel.
machine=(-accel tcg -cpu Westmere)
if [[ -w /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo; then
	machine=(-accel kvm -cpu host)
fi
TMPDIR=$work timeout --foreground 4h qemu-system-x86_64 "${machine[@]}" -smp 2 -m 6G -nodefaults -display none -no-reboot \
	-serial "file:$work/console" -serial stdio -snapshot -device virtio-rng-pci \
	-drive file=.cache/vm.ext4,format=raw,if=none,id=root -device nvme,drive=root,serial=root \
	-drive "file=$work/files.ext4,format=raw,if=virtio" \
	-kernel .cache/vmlinuz -append "console=ttyS0 root=/dev/nvme0n1 rw quiet panic=-1 mitigations=off systemd.unit=multi-user.target \
systemd.wants=kernel-command-line.service systemd.run_success_action=poweroff systemd.run_failure_action=poweroff \
systemd.run=\"/bin/sh -c 'udevadm settle; mount /dev/vda /mnt && bash /mnt/main'\" envworker-vm" </dev/null

if ! grep -aq 'envworker-vm: done' "$work/console"; then
	tail -n 50 "$work/console"
	echo "The machine stopped before the tests had ended." >&2
	exit 1
fi
! grep -a 'envworker-vm: .* failed' "$work/console"
