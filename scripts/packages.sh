#!/bin/sh
# Installs the system packages that are missing for `make run` (run), `make test` (test), the tests that start Docker
# (docker) or `make test-vm` (vm).
set -eu
PATH=$PATH:/usr/sbin:/sbin

# Each is PROGRAM=PACKAGE.
wanted="runc=runc mkfs.ext4=e2fsprogs"
if [ "$1" = test ]; then
	wanted="$wanted
		containerd=containerd debootstrap=debootstrap docker-registry=docker-registry
		gcc=gcc git=git curl=curl rg=ripgrep node=nodejs npm=npm
		ssh=openssh-client /usr/bin/pip=python3-pip psql=postgresql-client pg_createcluster=postgresql"
elif [ "$1" = docker ]; then
	wanted="$wanted dockerd=docker.io iptables=iptables ip=iproute2 debootstrap=debootstrap dpkg-scanpackages=dpkg-dev"
elif [ "$1" = vm ]; then
	wanted="$wanted qemu-system-x86_64=qemu-system-x86"
fi

missing=
for pair in $wanted; do
	command -v "${pair%=*}" >/dev/null || missing="$missing ${pair#*=}"
done
[ -n "$missing" ] || exit 0
if ! command -v apt-get >/dev/null; then
	echo "Install these with your package manager, and try again:$missing" >&2
	exit 1
fi

echo "Installing$missing"
# Some are servers, which the tests start by themselves.
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
	trap 'rm -f $policy' EXIT
	printf '#!/bin/sh\nexit 101\n' >$policy
	chmod +x $policy
fi
apt-get update -qq
# shellcheck disable=SC2086 # a list
DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -qq -y --no-install-recommends $missing >/dev/null
