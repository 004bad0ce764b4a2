#!/bin/sh
# Installs or upgrades this checkout as a system service. Run it again after adding a credential.
# It starts nothing, and keeps an existing configuration.
set -eu
umask 022
here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
prefix=/opt/sendledger
settings=/etc/sendledger
units=/etc/systemd/system
python=${PYTHON:-/usr/bin/python3} # not one from a home folder, which the service cannot see

fail() { printf 'sendledger: %s\n' "$*" >&2; exit 1; }

[ "$(id -u)" = 0 ] || fail "run this as root"
"$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
    fail "$python must be Python 3.11 or later, with its venv module (python3-venv); or name another in PYTHON"

id sendledger >/dev/null 2>&1 ||
    useradd --system --user-group --home-dir /var/lib/sendledger --shell /usr/sbin/nologin sendledger
install -d -o sendledger -g sendledger -m 700 /var/lib/sendledger /var/backups/sendledger
install -d -g sendledger -m 750 $settings $settings/credentials
if [ ! -e $settings/sendledger.toml ]; then
    echo 'state_dir = "/var/lib/sendledger"' >$settings/sendledger.toml
    chgrp sendledger $settings/sendledger.toml
    chmod 640 $settings/sendledger.toml
fi

loads='[Service]'
for file in "$settings"/credentials/*; do
    [ -f "$file" ] || continue
    case ${file##*/} in *[!A-Za-z0-9._-]*) fail "$file: name a credential with letters, digits, '.', '_' and '-'" ;; esac
    chown root:sendledger "$file"
    chmod 640 "$file"
    loads="$loads
LoadCredential=${file##*/}:$file"
done

"$python" -m venv $prefix
$prefix/bin/pip install --quiet --disable-pip-version-check --constraint "$here/../constraints.txt" "$here/..[ses]"
install -D -m 755 "$here/verify.sh" $prefix/libexec/verify.sh
install -m 755 "$here/sendledger" /usr/local/bin/sendledger
install -m 644 "$here"/*.service "$here"/*.timer $units
for unit in sendledger sendledger-verify; do
    mkdir -p $units/$unit.service.d
    printf '%s\n' "$loads" >$units/$unit.service.d/credentials.conf
done
systemctl daemon-reload

cat <<NEXT
Installed. If this was an upgrade: sendledger migrate && systemctl restart sendledger
If not, put accounts and channels in $settings/sendledger.toml, and their secrets in $settings/credentials. Then:
  $here/install.sh    # again, after you add a secret
  sendledger migrate
  sendledger doctor
  systemctl enable --now sendledger.service sendledger-verify.timer
NEXT
