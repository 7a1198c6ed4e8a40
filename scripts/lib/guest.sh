# Runs a command in a qemu guest that has Debian's kernel and no network. It sees this machine's
# files, and can write only to the reports.
# shellcheck shell=bash disable=SC2154

guest=$cache/guest

# guest_modules NAME...: the files of these modules, each after those that it needs.
guest_modules() {
  local name file needed
  for name; do
    file=$(find "$guest/package" -name "${name//[-_]/[-_]}.ko*" -print -quit)
    # Otherwise it is part of the kernel.
    [[ -n $file ]] || continue
    IFS=, read -ra needed < <(xzcat -f "$file" | tr '\0' '\n' | sed -n 's/^depends=//p')
    guest_modules "${needed[@]}"
    echo "$file"
  done
}

# The package is only unpacked, so this machine boots as before.
fetch_guest_kernel() (
  set -e
  rm -rf "$guest"
  mkdir -p "$guest/modules"
  cd "$guest"
  apt-get download -qq "$(apt-cache depends linux-image-amd64 | awk '/Depends/ { print $2; exit }')"
  dpkg-deb --extract linux-image-*.deb package
  local file count=100
  for file in $(guest_modules virtio_pci 9pnet_virtio 9p dummy crc32_generic rdma_rxe |
    awk '!seen[$0]++'); do
    count=$((count + 1))
    xzcat -f "$file" >"modules/$count.ko"
  done
  mv package/boot/vmlinuz-* kernel
  rm -rf package linux-image-*.deb
)

has_static_busybox() { command -v busybox && ! ldd "$(command -v busybox)"; }
has_soft_roce_driver() { compgen -G '/usr/lib/*/libibverbs/librxe*'; }

need_guest() {
  need qemu-system-x86_64:qemu-system-x86 has_static_busybox:busybox-static xzcat:xz-utils \
    rdma:iproute2 has_soft_roce_driver:ibverbs-providers || return
  lacking=("Debian's linux-image-amd64")
  [[ -e $guest/kernel ]] && return
  say "Unpacking into $guest: ${lacking[*]}"
  fetch_guest_kernel
  [[ -e $guest/kernel ]]
}

# The guest's first program. It runs /command with this machine's files as its root.
guest_init() {
  cat <<'INIT'
#!/busybox sh
/busybox mkdir /bin /host
/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$options,ro,cache=loose" host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/shm
mount -t tmpfs tmpfs /host/run
mount -t 9p -o "$options" reports "/host$(cat /reports_path)"
cp /command /host/run
chroot /host /bin/bash /run/command
poweroff -f
INIT
}

# in_guest COMMAND...: runs it in this folder, with this PATH and LD_LIBRARY_PATH.
in_guest() {
  local folder status=$reports/guest-status
  folder=$(mktemp -d) && mkdir -p "$reports" && rm -f "$status" || return
  cp -r "$(command -v busybox)" "$guest/modules" "$folder"
  guest_init >"$folder/init"
  chmod +x "$folder/init"
  echo "$reports" >"$folder/reports_path"
  local variables=(PATH="$PATH" LD_LIBRARY_PATH="${LD_LIBRARY_PATH:-}"
    HOME=/run TMPDIR=/run TEST_TMPDIR=/run/)
  echo "cd ${PWD@Q} && env ${variables[*]@Q} ${*@Q}; echo \$? >${status@Q}" >"$folder/command"
  (cd "$folder" && find . -path ./initrd -o -print | busybox cpio -o -H newc >initrd 2>/dev/null)
  timeout --foreground 1800 qemu-system-x86_64 -accel tcg -cpu Nehalem -smp 2 -m 4G -nic none \
    -nodefaults -display none -serial stdio -no-reboot -kernel "$guest/kernel" \
    -initrd "$folder/initrd" -append 'console=ttyS0 loglevel=1 panic=-1' \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -virtfs "local,path=$reports,mount_tag=reports,security_model=none" </dev/null
  rm -rf "$folder"
  [[ -s $status ]] && return "$(<"$status")"
}
