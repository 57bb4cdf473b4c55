#!/bin/sh
# The steps that all images share, on Debian or Ubuntu. Usage: install.sh EXTRAS
set -eu
source=$(dirname "$0")/..
extras=$1

apt-get update
python_version=$(apt-cache depends python3 | sed -n 's/^ *Depends: python\(3\.[0-9]*\)$/\1/p')
# Triton runs workers through libpython. tini reaps those that a crash of Triton orphans.
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    ca-certificates "libpython$python_version" python3-venv tini
apt-get clean
rm -rf /var/lib/apt/lists/*

# The checkout may have been made under any umask.
chmod -R a+rX "$source"
# Pip would take a package on the base image's PYTHONPATH for one of ours, and Python would prefer it.
theirs=${PYTHONPATH:-}
unset PYTHONPATH
/usr/bin/python3 -m venv /opt/amdinfer
/opt/amdinfer/bin/pip install --no-cache-dir "$source${extras:+[$extras]}"
echo "$theirs" | tr : '\n' > "/opt/amdinfer/lib/python$python_version/site-packages/base-image.pth"
install -m 755 "$source/docker/healthcheck.py" /opt/amdinfer/bin/amdinfer-healthcheck
install -m 755 "$source/docker/pipeline.py" /opt/amdinfer/bin/amdinfer-sample-pipeline
cp -r "$source/model_repository" /models

groupadd --gid 10001 amdinfer
useradd --uid 10001 --gid 10001 --no-log-init --home-dir /tmp --shell /usr/sbin/nologin amdinfer
install -d -o amdinfer -g amdinfer /var/cache/amdinfer
# A new volume takes this folder's owner and mode: the group may add sockets, and remove only its own.
install -d -o amdinfer -g amdinfer -m 1770 /run/amdinfer
