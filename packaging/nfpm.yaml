# packaging/build-deb runs nfpm in the directory where it has staged these files.
name: xroce
arch: ${ARCH}
version: ${VERSION}
version_schema: none
section: net
maintainer: The xroce authors
homepage: https://github.com/xroce/xroce
license: MIT
description: |
  RoCEv2 and iWARP on any network interface, through XDP, tc or sockets
  xroce makes a network interface an RDMA device, with no RDMA hardware and
  no kernel module. Unmodified libibverbs programs use it through xroce run.
depends:
  - libc6 (>= ${GLIBC})
umask: 0o022
contents:
  - { src: xroce, dst: /usr/bin/xroce, file_info: { mode: 0o755 } }
  # Not on the loader's path: only xroce run puts it before the system's libibverbs.
  - { src: lib, dst: /usr/lib/xroce, type: tree }
  - { src: xroce.h, dst: /usr/include/xroce.h }
  - { src: xroce@.service, dst: /usr/lib/systemd/system/xroce@.service }
  - { src: xroce.bash, dst: /usr/share/bash-completion/completions/xroce }
  - { src: xroce.1.gz, dst: /usr/share/man/man1/xroce.1.gz }
  - { src: doc, dst: /usr/share/doc/xroce, type: tree }
